version: 1
description: Tiles for the Triton serving kernels. Reasoned from the compiled code, not measured.
# Where a tile does not fit a chip, the knobs give way from the last to the first.
rules:
  - name: one tile serves both decode and prefill where the batch must not matter
    when: {backend: triton, op: paged, has: batch_invariant}
    set: {block_m: 64, prefetch: true, block_n: 64, programs_per_unit: 8}

  - name: many heads on one KV head fill a larger tile
    when: {backend: triton, op: paged, q_len: {max: 4}, kv_heads: 1, heads: {min: 32}}
    set: {block_m: 64, prefetch: true, block_n: 32}

  - name: decode is bandwidth, so small tiles share the keys evenly
    when: {backend: triton, op: paged, q_len: {max: 4}}
    set: {block_m: 16, prefetch: true, block_n: 64, schedule: stream_k, programs_per_unit: 2}

  - name: a few new tokens still wait for the keys
    when: {backend: triton, op: paged, q_len: {max: 32}}
    set: {block_m: 64, prefetch: true, block_n: 32, schedule: stream_k, programs_per_unit: 2}

  - name: in a large packed batch, one long decode must not hold up the prefills
    when: {backend: triton, op: paged, has: varlen, batch: {min: 16}}
    set: {block_m: 128, prefetch: true, block_n: 64, schedule: stream_k}

  - name: prefill
    when: {backend: triton, op: paged}
    set: {block_m: 128, prefetch: true, block_n: 64, schedule: tiles, programs_per_unit: 1}

  - name: many heads share each latent key in 64-row tiles
    when:
      backend: triton
      op: mla_decode
      any:
        - heads: {min: 64}
        - {heads: {min: 32}, q_len: {min: 2}}
        - q_len: {min: 4}
    set: {block_m: 64, prefetch: true, block_n: 32, schedule: stream_k, programs_per_unit: 1}

  - name: few heads wait for the latent cache
    when: {backend: triton, op: mla_decode}
    set: {block_m: 16, prefetch: true, block_n: 32, schedule: stream_k, programs_per_unit: 2}

  - name: few tokens wait for the weights
    when: {backend: triton, op: mla_preprocess, q_len: {max: 32}}
    set: {block_m: 32}

  - name: many tokens are arithmetic
    when: {backend: triton, op: mla_preprocess, q_len: {above: 128}}
    set: {block_m: 128}

  - name: in between
    when: {backend: triton, op: mla_preprocess}
    set: {block_m: 64}
