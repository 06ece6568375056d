version: 1
description: Kernels that load each tile when they need it.
rules:
  - name: no-prefetch
    set: {prefetch: false}
