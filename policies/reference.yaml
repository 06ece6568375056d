version: 1
description: Plain PyTorch for every call, to rule a kernel out as the cause of a fault.
rules:
  - name: reference
    prefer: [reference]
