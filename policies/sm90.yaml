version: 1
description: Defaults for NVIDIA Hopper. Measured on an H100.
rules:
  - name: a few queries over many keys need the keys split, which with these only triton does
    when:
      arch: sm90
      op: forward
      q_len: {max: 16}
      kv_len: {above: 2048}
      any:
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
  - name: few rows fill one warpgroup
    when: {backend: cuda, op: forward, q_len: {max: 64}}
    set: {block_m: 64}
  - name: small heads are bound by the softmax, which a third warpgroup hides
    when: {backend: cuda, op: forward, head_dim: {max: 64}, value_dim: {max: 64}}
    set: {block_m: 192}
  - name: over few keys, clearing and rounding dQ's sums costs more than a second pass
    when: {backend: cuda, op: backward, kv_len: {max: 1024}}
    set: {backward: split}
  - name: large heads leave no room to fuse dQ
    when:
      backend: cuda
      op: backward
      any: [{head_dim: {above: 128}}, {value_dim: {above: 128}}]
    set: {backward: split}
