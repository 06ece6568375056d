version: 1
description: Defaults for NVIDIA Hopper. Reasoned, not measured.
rules:
  - name: native kernels first
    when: {arch: sm90}
    prefer: [cuda, triton, sdpa]
