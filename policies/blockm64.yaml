version: 1
description: Tiles of 64 query rows in forward and paged calls.
rules:
  - name: blockm64
    when: {op: [forward, paged]}
    set: {block_m: 64}
