version: 1
description: The dense native kernels on NVIDIA Turing to Ada and consumer Blackwell. Not measured on these chips.
# The backend takes the nearest tile that fits the chip, and without a rule the likeliest to be fast.
rules:
  - name: triton for a few queries over many keys, since only it splits the keys of such a call
    when:
      arch: &chips [sm75, sm80, sm86, sm87, sm89, sm120, sm121]
      op: forward
      q_len: {max: 64}
      kv_len: {above: 1024}
      any:
        - q_len: {above: 2}
        - has: mask
        - has: mask_mod
        - has: score_mod
        - has: alibi
        - has: varlen
        - has: dropout
    prefer: [triton, cuda, sdpa]
  - name: kernels that split the keys, where the tiles would leave compute units idle
    when:
      arch: [sm80, sm86, sm87, sm89, sm120, sm121]
      op: forward
      q_len: {above: 64}
      kv_len: {above: 2048}
      tiles_per_unit: {below: 1}
      lacks: [mask, varlen]
    prefer: [sdpa, triton, cuda]
  - name: torch's kernel for wide heads on Turing, whose shared memory leaves ours tiny tiles
    when:
      arch: sm75
      op: [forward, backward]
      q_len: {above: 16}
      lacks: [varlen]
      any: [{head_dim: {above: 128}}, {value_dim: {above: 128}}]
    prefer: [sdpa, cuda]
  # Above 192 torch's FlashAttention-2 has no backward pass on these chips.
  - name: torch's backward pass for wide heads in 99 KiB, where ours has no room to prefetch
    when:
      arch: &small [sm86, sm89, sm120, sm121]
      op: backward
      head_dim: {above: 128, max: 192}
      q_len: {min: 128}
      lacks: [mask, varlen]
    prefer: [sdpa, cuda, triton]

  - name: stream-K with 16-row tiles for decoding from a long cache, which bandwidth limits
    when: &decoding
      backend: cuda
      arch: *chips
      op: forward
      q_len: {max: 16}
      any: [{kv_len: {above: 1024}}, {has: gqa, q_len: {max: 2}, kv_len: {above: 256}}]
    set: {schedule: stream_k, block_m: 16}
  - name: 32 keys a step for decoding with large heads, to keep a stage at 32 KiB
    when: {<<: *decoding, head_dim: {above: 128}}
    set: {block_n: 32}
  - name: 64 keys a step for decoding, 16 for each warp
    when: *decoding
    set: {block_n: 64}
  - name: a block for each tile
    when: {backend: cuda, arch: *chips, op: [forward, backward]}
    set: {schedule: tiles}

  - name: 64-row tiles for few queries or a small grid, to use more compute units
    when:
      backend: cuda
      arch: *chips
      op: forward
      any: [{q_len: {max: 64}}, {tiles_per_unit: {below: 2}}]
    set: {block_m: 64}
  - name: 64-key tiles for few keys or a small grid, to use more compute units
    when:
      backend: cuda
      arch: *chips
      op: backward
      any: [{kv_len: {max: 64}}, {kv_len: {max: 2048}, tiles_per_unit: {below: 1}}]
    set: {block_n: 64}

  # These tiles leave no registers for the options that `lacks` names.
  - name: two blocks of lone warps for the backward pass of small heads in 163 KiB
    when: &plain
      backend: cuda
      arch: [sm80, sm87]
      op: backward
      lacks: [mask, mask_mod, score_mod, dropout, softcap, alibi]
      head_dim: {max: 64}
      value_dim: {max: 64}
      kv_len: {above: 64}
      tiles_per_unit: {min: 2}
    set: {block_m: 32, block_n: 128, prefetch: true}
  - name: one block of 256 rows for a large grid in 99 KiB, where two of 128 would take 32 keys a step
    when:
      <<: *plain
      arch: *small
      op: forward
      lacks: [mask, mask_mod, score_mod, dropout, softcap, alibi, window, varlen]
      head_dim: {above: 96, max: 128}
      value_dim: {max: 128}
      q_len: {above: 2048}
      tiles_per_unit: {min: 12}
    set: {block_m: 256, block_n: 64, prefetch: false}
  - name: two blocks of small tiles for wide heads in 99 KiB, where one large one could not prefetch
    when:
      <<: *plain
      arch: *small
      op: forward
      head_dim: {above: 224}
      value_dim: {above: 224}
    set: {block_m: 64, block_n: 16, prefetch: true}
  - name: prefetch in place of warp pairs for the backward pass of head dim 128 in 99 KiB
    when: {<<: *plain, arch: *small, head_dim: {above: 96, max: 128}, value_dim: {max: 128}}
    set: {block_m: 32, block_n: 128, prefetch: true}
