version: 1
description: Defaults for AMD MI300. Reasoned, not measured.
rules:
  - name: native kernels first
    when: {arch: gfx942}
    prefer: [hip, triton, sdpa]
