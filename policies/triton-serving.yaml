version: 1
description: Tiles for the Triton serving kernels. Reasoned, not measured.
rules: []
