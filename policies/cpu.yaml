version: 1
description: Defaults for CPUs. Reasoned, not measured.
rules:
  - name: torch's fused kernel is the fast path
    when: {vendor: cpu}
    prefer: [sdpa]
  - name: Triton only interprets on a CPU
    when: {vendor: cpu}
    avoid: [triton]
