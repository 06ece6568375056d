version: 1
description: Tiles for the dense Triton kernels. Forward on sm90 is measured on an H100, the rest reasoned.
# The backend takes the nearest tile that fits the chip.
rules:
  - name: a few queries fill a small tile, with the heads of a group packed into it
    when: {backend: triton, op: forward, q_len: {max: 4}}
    set: {block_m: 16, block_n: 64}
  - name: three-pass float32 tiles take four times the shared memory
    when: {backend: triton, op: forward, dtype: float32}
    set: {block_m: 64, block_n: 32}
  - name: small grids keep every compute unit busy with 64-row tiles
    when:
      backend: triton
      op: forward
      any: [{q_len: {max: 64}}, {tiles_per_unit: {below: 4}}]
    set: {block_m: 64, block_n: 64}
  - name: a float mask's tile needs registers of its own
    when: {backend: triton, op: forward, has: float_mask}
    set: {block_n: 64}
  - name: on Hopper small heads leave room for long tiles
    when: {backend: triton, op: forward, arch: sm90, head_dim: {max: 64}, value_dim: {max: 64}}
    set: {block_n: 128}
  - name: on Hopper two programs to a multiprocessor overlap one's softmax with the other's products
    when: {backend: triton, op: forward, arch: sm90, head_dim: {max: 128}, value_dim: {max: 128}}
    set: {block_m: 64}
  - name: wide heads are read anew for each tile, which square tiles do least
    when: {backend: triton, op: forward, arch: sm90, head_dim: {above: 256}}
    set: {block_n: 128}
  - name: forward tiles
    when: {backend: triton, op: forward}
    set: {block_m: 128, block_n: 64}

  - name: large heads and float masks leave room for few rows
    when:
      backend: triton
      op: backward
      any: [{head_dim: {above: 128, max: 256}}, {has: float_mask}]
    set: {block_m: 32}
  - name: on Hopper small heads leave room for two programs to a multiprocessor
    when: {backend: triton, op: backward, arch: sm90, dtype: [float16, bfloat16], head_dim: {max: 64}}
    set: {block_n: 64}
  - name: Hopper holds 128 keys in two warpgroups
    when: {backend: triton, op: backward, arch: [sm90, "sm10?"], dtype: [float16, bfloat16]}
    set: {block_m: 64, block_n: 128}
  - name: backward tiles
    when: {backend: triton, op: backward}
    set: {block_m: 32, block_n: 64, backward: split}
