version: 1
description: Tiles of 128 query rows in forward and paged calls.
rules:
  - name: blockm128
    when: {op: [forward, paged]}
    set: {block_m: 128}
