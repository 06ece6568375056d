version: 1
description: Tiles for the native serving kernels on NVIDIA Hopper. Reasoned, not measured.
rules:
  - name: these kernels have not yet run on a card
    when:
      arch: sm90
      any: [{op: [paged, mla_decode]}, {op: forward, dtype: float8_*}]
    avoid: [cuda]

  - name: one tile serves both decode and prefill where the batch must not matter
    when: {backend: cuda, op: paged, has: batch_invariant}
    set: {block_m: 64, block_n: 64}

  - name: decode is bandwidth, so small tiles share the keys evenly
    when: {backend: cuda, op: paged, q_len: {max: 2}}
    set: {block_m: 16, block_n: 64, schedule: stream_k}

  - name: a few new tokens still wait for the keys
    when: {backend: cuda, op: paged, q_len: {max: 32}}
    set: {block_m: 64, block_n: 64, schedule: stream_k}

  - name: prefill
    when: {backend: cuda, op: paged}
    set: {block_m: 128, block_n: 128, schedule: tiles}

  - name: many heads share each latent key in 64-row tiles
    when:
      backend: cuda
      op: mla_decode
      any: [{heads: {above: 16}}, {q_len: {min: 2}}]
    set: {block_m: 64, block_n: 64, schedule: stream_k}

  - name: few heads wait for the latent cache
    when: {backend: cuda, op: mla_decode}
    set: {block_m: 16, block_n: 16, schedule: stream_k}
