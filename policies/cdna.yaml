# The first rule that gives a knob wins. Where a tile does not fit the chip, the nearest one runs.
version: 1
description: Tiles for the dense HIP kernels on any CDNA chip. Reasoned from counts, not measured.
rules:
  - name: small grids keep every compute unit busy with 64-row tiles
    when:
      backend: hip
      op: forward
      any:
        - q_len: {max: 64}
        - tiles_per_unit: {below: 4}
    set: {block_m: 64}
  - name: from 32 rows a wave, each LDS read feeds two MFMAs
    when: {backend: hip, op: forward}
    set: {block_m: 128}
  - name: 64 keys halve the barriers of 32
    when: {backend: hip, op: forward, head_dim: {max: 192}, value_dim: {max: 128}}
    set: {block_n: 64}
  - name: wider heads need the registers and the LDS
    when: {backend: hip, op: forward}
    set: {block_n: 32}

  - name: few keys fill the chip only in small tiles
    when:
      backend: hip
      op: backward
      any:
        - kv_len: {max: 64}
        - tiles_per_unit: {below: 4}
    set: {block_n: 64}
  - name: wide heads leave the fused form no LDS of its own and few registers
    when: {backend: hip, op: backward, head_dim: {above: 256}}
    set: {backward: split}
  - name: the fused form takes five products, the split form seven
    when: {backend: hip, op: backward}
    set: {backward: fused, block_m: 32, block_n: 128}

  - name: longest tiles first, with the next tile's loads in flight
    when: {backend: hip, op: [forward, backward]}
    set: {schedule: tiles, prefetch: true}
