# Every word of format version 1. Later releases must read this file as it is.
version: 1
description: The whole language
extends: [blockm128]
rules:
  - name: small grids keep every compute unit busy with 64-row tiles
    when:
      arch: [gfx936, gfx938]
      head_dim: [64, 96, 128]
      any:
        - q_len: {max: 64}
        - tiles_per_unit: {below: 4}
    prefer: [hip, triton]
    set: {block_m: 64, prefetch: true}
  - name: every other fact
    when:
      op: [forward, backward, paged, append, mla_*]
      backend: triton
      vendor: [amd, nvidia]
      arch: gfx9*
      dtype: [fp16, bf16, float32]
      kv_dtype: float8_*
      batch: {min: 1, max: 8}
      heads: {above: 4}
      kv_heads: [1, {min: 8}]
      kv_len: {below: 4096}
      value_dim: 128
      page_size: 16
      alignment: 16
      has: [causal, window]
      lacks: dropout
      torch: 2.10
      triton: ">=3.6,<4"
    avoid: [sdpa, cuda]
    set: {block_n: 32, kv_splits: 0, schedule: stream_k, backward: split}
  - when: {exactly: []}
    require: [deterministic, batch_invariant]
