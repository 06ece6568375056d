version: 1
rules:
  - name: the benchmark counts attnkit's own kernels
    avoid: [sdpa]
