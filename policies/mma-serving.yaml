version: 1
description: The native serving kernels on NVIDIA Turing to Ada and consumer Blackwell. Reasoned, not measured.
rules:
  - name: native kernels first for paged attention and MLA
    when: {arch: &chips [sm75, sm80, sm86, sm87, sm89, sm120, sm121], op: [paged, mla_decode]}
    prefer: [cuda, triton]

  - name: Turing has no copies that run beside the arithmetic
    when: {backend: cuda, arch: sm75, op: [paged, mla_decode]}
    set: {prefetch: false}

  - name: small tiles for MLA, whose 512 channels take four warps' registers
    when: {backend: cuda, arch: *chips, op: mla_decode}
    set: {block_m: 16, block_n: 16, schedule: stream_k}

  - name: 16 keys a step for the largest heads, to keep a stage at 32 KiB
    when: {backend: cuda, arch: *chips, op: paged, any: [{head_dim: {above: 256}}, {value_dim: {above: 256}}]}
    set: {block_m: 16, block_n: 16}

  - name: one tile size for decode and prefill under batch_invariant, on four warps
    when: {backend: cuda, arch: *chips, op: paged, has: batch_invariant}
    set: {block_m: 32, block_n: 32, schedule: tiles}

  - name: a launch of their own for the decodes in a batch with prefills, on four warps
    when: {backend: cuda, arch: *chips, op: paged, has: varlen, batch: {min: 2}, q_len: {above: 32}, kv_len: {above: 8192}}
    set: {schedule: mixed}

  - name: no stream-K for prefills, one sequence or short ones, which have no imbalance to even out
    when: {backend: cuda, arch: *chips, op: paged, any: [{q_len: {above: 32}}, {batch: 1}, {kv_len: {max: 1024}}]}
    set: {schedule: tiles}

  - name: 16-row tiles where they hold all of a KV head's queries and heads
    when:
      backend: cuda
      arch: *chips
      op: paged
      any: &sixteen_rows
        - {q_len: 1, group_size: {max: 16}}
        - {q_len: 2, group_size: {max: 8}}
        - {q_len: {max: 4}, group_size: {max: 4}}
        - {q_len: {max: 16}, group_size: 1}
    set: {block_m: 16}

  - name: 32 keys a step for decoding with large heads on four warps, to keep a stage at 32 KiB
    when: {backend: cuda, arch: *chips, op: paged, head_dim: {above: 128}, any: *sixteen_rows}
    set: {block_n: 32}

  - name: 64 keys a step for decoding, 16 for each warp
    when: {backend: cuda, arch: *chips, op: paged, any: *sixteen_rows}
    set: {block_n: 64}

  - name: 32-row tiles for large heads, which take two warps' registers
    when: {backend: cuda, arch: *chips, op: paged, any: [{head_dim: {above: 192}}, {value_dim: {above: 128}}]}
    set: {block_m: 32, block_n: 16}

  - name: 32-row tiles for functions on Blackwell, whose code takes more registers
    when:
      backend: cuda
      arch: [sm120, sm121]
      op: paged
      head_dim: {above: 64}
      any: [{has: mask_mod}, {has: score_mod}]
    set: {block_m: 32}

  - name: 64 keys a step where two blocks of them fit the shared memory and the registers
    when:
      backend: cuda
      arch: *chips
      op: paged
      lacks: [mask_mod, score_mod, qq_bias]
      any: [{head_dim: {max: 64}, value_dim: {max: 64}}, {arch: [sm80, sm87], head_dim: {max: 128}}]
    set: {block_n: 64}

  - name: default tiles on four warps
    when: {backend: cuda, arch: *chips, op: paged}
    set: {block_m: 64, block_n: 32, schedule: stream_k}
