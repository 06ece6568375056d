version: 1
description: Defaults for AMD MI350. Reasoned, not measured.
rules:
  - name: native kernels first
    when: {arch: gfx950}
    prefer: [hip, triton, sdpa]
