version: 1
description: Kernels that load the next tile while they compute this one.
rules:
  - name: prefetch
    set: {prefetch: true}
