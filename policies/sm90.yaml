version: 1
description: Defaults for NVIDIA Hopper. Measured on an H100.
rules:
  - name: a few queries over many keys need the keys split, which only triton does for dense calls
    when: {arch: sm90, op: forward, q_len: {max: 16}, kv_len: {above: 2048}}
    prefer: [triton, cuda, sdpa]
  - name: native kernels first
    when: {arch: sm90}
    prefer: [cuda, triton, sdpa]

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
