version: 1
description: Defaults for CPUs. Reasoned.
rules:
  - name: torch's fused kernel is the fast path on a CPU, and Triton only interprets there
    when: {vendor: cpu}
    prefer: [sdpa]
    avoid: [triton]
