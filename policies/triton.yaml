version: 1
description: Tiles for the dense Triton kernels. Reasoned, not measured.
rules: []
