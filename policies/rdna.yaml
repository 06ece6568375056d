version: 1
description: Defaults for AMD Radeon (RDNA). Reasoned, not measured.
rules:
  # `sdpa` declines where torch has no fused kernel for the card. A window would cost it a bias, and
  # with dropout or packing a graph could not capture it.
  - name: torch's fused kernels were tuned for Radeon
    when: {arch: &chips ["gfx10??", "gfx11??", "gfx12??"], op: [forward, backward], lacks: [window, dropout, varlen]}
    prefer: [sdpa, triton]

  - name: RDNA has no MFMA instructions for the native kernels, so Triton runs the rest
    when: {arch: *chips}
    prefer: [triton]

  - name: on Radeon wide paged heads spill least with 32 rows
    when: {backend: triton, arch: ["gfx11??", "gfx12??"], op: paged, head_dim: {above: 128}}
    set: {block_m: 32}

  - name: on Radeon a decoding tile fits the registers with few keys and no prefetch
    when: {backend: triton, arch: ["gfx11??", "gfx12??"], op: [forward, paged], q_len: {max: 4}, lacks: batch_invariant}
    set: {block_m: 16, block_n: 32, prefetch: false}

  - name: on Radeon a tile of queries fits the registers with few keys and no prefetch
    when: {backend: triton, arch: ["gfx11??", "gfx12??"], op: [forward, paged]}
    set: {block_m: 64, block_n: 32, prefetch: false}

  - name: on Radeon a backward tile fits the registers with few rows and no prefetch
    when: {backend: triton, arch: ["gfx11??", "gfx12??"], op: backward}
    set: {block_m: 32, block_n: 64, prefetch: false}
