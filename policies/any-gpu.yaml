version: 1
description: The order on a GPU that no other file speaks of. Reasoned.
rules:
  - name: native kernels, then portable ones, then torch's
    when: {vendor: [nvidia, amd]}
    prefer: [cuda, hip, triton, sdpa]
