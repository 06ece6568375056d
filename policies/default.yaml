version: 1
description: What attnkit does when nobody says otherwise.
# The earlier file wins. Chips come first, then the tiles that hold for any chip.
extends:
  - cpu
  - dcu
  - cdna
  - gfx90a
  - gfx942
  - gfx950
  - cdna-serving
  - rdna
  - mma-serving
  - mma
  - sm80
  - sm86
  - sm90
  - sm90-serving
  - sm100
  - triton-serving
  - triton
  - any-gpu
