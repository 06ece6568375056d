version: 1
description: Bit-equal outputs and gradients from run to run.
rules:
  - name: deterministic
    require: [deterministic]
