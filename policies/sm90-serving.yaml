version: 1
description: Tiles for the native serving kernels on NVIDIA Hopper. Measured on an H100 for decoding; reasoned for the rest.
rules:
  - name: few FP8 queries do not pay for a float16 copy of the values
    when: {arch: sm90, op: forward, dtype: float8_*, q_len: {max: 128}}
    avoid: [cuda]

  - name: one tile serves both decode and prefill where the batch must not matter
    when: {backend: cuda, op: paged, has: batch_invariant}
    set: {block_m: 64, block_n: 64}

  - name: more than 16 heads to a KV head would read its pages twice in 16-row tiles
    when:
      backend: cuda
      op: paged
      q_len: {max: 32}
      any:
        - {kv_heads: 1, heads: {above: 16}}
        - {kv_heads: {max: 2}, heads: {above: 32}}
        - {kv_heads: {max: 4}, heads: {above: 64}}
    set: {block_m: 64, block_n: 64}

  - name: large heads keep a decode stage at 32 KiB with fewer keys
    when: {backend: cuda, op: paged, q_len: {max: 2}, head_dim: {above: 128}, kv_dtype: [bf16, fp16]}
    set: {block_n: 32}

  - name: small heads and FP8 pages fill a decode stage with more keys
    when:
      backend: cuda
      op: paged
      q_len: {max: 2}
      any: [{head_dim: {max: 64}}, {head_dim: {max: 128}, kv_dtype: float8_*}]
    set: {block_n: 128}

  - name: decode is bandwidth, so small tiles share the keys evenly
    when: {backend: cuda, op: paged, q_len: {max: 2}}
    set: {block_m: 16, block_n: 64, schedule: stream_k}

  - name: a few new tokens still wait for the keys
    when: {backend: cuda, op: paged, q_len: {max: 32}}
    set: {block_m: 64, block_n: 64, schedule: stream_k}

  - name: large heads have room for a third prefill stage only with fewer keys
    when: {backend: cuda, op: paged, head_dim: {above: 128}}
    set: {block_n: 64}

  - name: a bias among new tokens over FP8 pages leaves no registers for long tiles
    when: {backend: cuda, op: paged, has: qq_bias, kv_dtype: float8_*}
    set: {block_n: 64}

  - name: prefill
    when: {backend: cuda, op: paged}
    set: {block_m: 128, block_n: 128, schedule: tiles}

  - name: many heads share each latent key in 64-row tiles
    when:
      backend: cuda
      op: mla_decode
      any: [{heads: {above: 16}}, {heads: {above: 8}, q_len: {min: 2}}, {q_len: {min: 3}}]
    set: {block_m: 64, block_n: 64, schedule: stream_k}

  - name: few heads wait for the latent cache
    when: {backend: cuda, op: mla_decode}
    set: {block_m: 16, block_n: 32, schedule: stream_k}
