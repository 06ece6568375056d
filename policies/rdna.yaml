version: 1
description: Defaults for AMD Radeon (RDNA). Reasoned, not measured.
rules:
  - name: RDNA has no MFMA instructions for the native kernels, so Triton runs everything
    when: {arch: ["gfx10??", "gfx11??", "gfx12??"]}
    prefer: [triton]
