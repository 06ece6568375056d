version: 1
description: Defaults for NVIDIA Hopper. Measured on an H100.
rules:
  - name: a few queries need their many keys split, which triton does for small batches and for any option
    when:
      arch: sm90
      op: forward
      q_len: {max: 16}
      kv_len: {above: 2048}
      any:
        - tiles_per_unit: {below: 8}
        - has: mask
        - has: alibi
        - has: varlen
        - has: dropout
        - head_dim: {above: 256}
        - value_dim: {above: 256}
    prefer: [triton, cuda, sdpa]
  - name: native kernels first
    when: {arch: sm90}
    prefer: [cuda, triton, sdpa]

  - name: large heads keep a decode stage at 32 KiB with fewer keys
    when: {backend: cuda, op: forward, q_len: {max: 2}, kv_len: {above: 2048}, head_dim: {above: 128}}
    set: {schedule: stream_k, block_n: 32}
  - name: decoding from a long dense cache is bandwidth, so small tiles share the keys evenly
    when: {backend: cuda, op: forward, q_len: {max: 2}, kv_len: {above: 2048}}
    set: {schedule: stream_k, block_m: 16, block_n: 64}
  - name: a few queries still wait for the keys
    when: {backend: cuda, op: forward, q_len: {max: 16}, kv_len: {above: 2048}}
    set: {schedule: stream_k, block_m: 64, block_n: 64}

  - name: few rows or few tiles spread over the chip one warpgroup at a time
    when:
      backend: cuda
      op: forward
      any: [{q_len: {max: 64}}, {tiles_per_unit: {max: 1}}]
    set: {block_m: 64}
  - name: few keys fill one small tile
    when: {backend: cuda, op: forward, kv_len: {max: 64}}
    set: {block_n: 64}
  - name: a small causal grid fits one wave of pairs
    when:
      backend: cuda
      op: [forward, backward]
      has: causal
      lacks: [window, mask, varlen]
      kv_len: {max: 1024}
      tiles_per_unit: {above: 1, below: 2}
    set: {block_m: 64, schedule: paired}
  - name: just over one wave of 128-row tiles fits one of 192
    when:
      backend: cuda
      op: forward
      value_dim: {max: 128}
      lacks: float_mask
      q_len: {min: 512}
      tiles_per_unit: {min: 2, max: 2.75}
    set: {block_m: 192}
  - name: many short causal sequences balance in pairs, with no counter to clear
    when:
      backend: cuda
      op: [forward, backward]
      has: causal
      lacks: [window, mask, varlen]
      kv_len: {max: 512}
      tiles_per_unit: {min: 16}
    set: {schedule: paired}
  - name: small heads and FP8 are bound by the softmax, which a third warpgroup hides
    when:
      backend: cuda
      op: forward
      q_len: {above: 1024}
      tiles_per_unit: {min: 6}
      any:
        - {head_dim: {max: 64}, value_dim: {max: 64}}
        - {dtype: float8_*, value_dim: {max: 128}}
    set: {block_m: 192}
  - name: long plain calls read each key once for three warpgroups
    when:
      backend: cuda
      op: forward
      dtype: [float16, bfloat16]
      head_dim: {above: 96, max: 128}
      value_dim: {max: 128}
      lacks: [window, mask, varlen, softcap, alibi, dropout]
      q_len: {min: 4096}
      kv_len: {min: 4096}
      tiles_per_unit: {min: 12}
    set: {block_m: 192}

  - name: large heads leave no room to fuse dQ
    when:
      backend: cuda
      op: backward
      any: [{head_dim: {above: 128}}, {value_dim: {above: 128}}]
    set: {backward: split}
  - name: a small grid spreads over the chip in small tiles
    when: {backend: cuda, op: backward, kv_len: {max: 1024}, tiles_per_unit: {max: 2}}
    set: {block_n: 64, block_m: 64}
  - name: few keys under many queries leave few tiles
    when: {backend: cuda, op: backward, kv_len: {max: 128}, q_len: {min: 1024}}
    set: {block_n: 64}
  - name: the widest heads stream too much for the L2 cache to interleave them
    when: {backend: cuda, op: backward, has: causal, lacks: [mask, varlen], head_dim: {above: 256}}
    set: {schedule: paired}
  - name: 48 rows leave the registers for dK and dV in one pass
    when: {backend: cuda, op: backward, head_dim: {above: 128, max: 192}, value_dim: {max: 128}}
    set: {block_m: 48}
  - name: over few keys, clearing and rounding dQ's sums costs more than a second pass
    when:
      backend: cuda
      op: backward
      any:
        - {kv_len: {max: 256}, tiles_per_unit: {min: 4}}
        - {kv_len: {max: 1024}, tiles_per_unit: {min: 16}}
        - {kv_len: {max: 1024}, tiles_per_unit: {max: 2}, head_dim: {above: 64}}
    set: {backward: split}
