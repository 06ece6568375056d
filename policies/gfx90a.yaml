version: 1
description: Defaults for AMD MI200. Reasoned, not measured.
rules:
  - name: native kernels first
    when: {arch: gfx90a}
    prefer: [hip, triton, sdpa]
