version: 1
description: Tiles for the native serving kernels on NVIDIA Hopper. Measured on an H200 and an H100.
rules:
  - name: 32 keys a step for the largest heads in 64-row tiles, to fit a second stage
    when:
      backend: cuda
      op: paged
      head_dim: {above: 256}
      any: [{q_len: {above: 1}}, {group_size: {above: 16}}, {has: batch_invariant}]
    set: {block_n: 32}

  - name: one tile size for decode and prefill under batch_invariant
    when: {backend: cuda, op: paged, has: batch_invariant}
    set: {block_m: 64, block_n: 64}

  - name: 64-row tiles for more than 16 query heads to a KV head, so that its pages are read once
    when: {backend: cuda, op: paged, q_len: {max: 32}, group_size: {above: 16}}
    set: {block_m: 64, block_n: 64}

  - name: 32 keys a step for a score function with wide values, to leave it registers
    when: {backend: cuda, op: paged, has: score_mod, q_len: {above: 2}, value_dim: {above: 192}}
    set: {block_n: 32}

  - name: 64 keys a step for a score function, to leave it registers
    when: {backend: cuda, op: paged, has: score_mod, q_len: {above: 2}}
    set: {block_n: 64}

  - name: 64-row tiles for draft tokens that overflow 16 rows, so that their pages are read once
    when:
      backend: cuda
      op: paged
      any:
        - {q_len: 2, group_size: {above: 8}, lacks: score_mod}
        - {q_len: 3, group_size: {above: 5}}
        - {q_len: 4, group_size: {above: 4}}
    set: {block_m: 64, block_n: 64}

  - name: a launch of their own for the decodes in a batch with prefills, where one may be long
    when: {backend: cuda, op: paged, has: varlen, batch: {min: 2}, q_len: {above: 32}, kv_len: {above: 8192}}
    set: {schedule: mixed}

  - name: no stream-K for one sequence or short ones, which have no imbalance to even out
    when: {backend: cuda, op: paged, any: [{batch: 1}, {kv_len: {max: 1024}}]}
    set: {schedule: tiles}

  - name: 16 keys a step for decoding with the largest heads, to keep a stage at 32 KiB
    when:
      backend: cuda
      op: paged
      head_dim: {above: 256}
      any: &held_in_16_bits [{kv_dtype: [bf16, fp16]}, {has: page_scales}]
    set: {block_n: 16}

  - name: 32 keys a step for decoding with large heads, to keep a stage at 32 KiB
    when: {backend: cuda, op: paged, q_len: {max: 2}, head_dim: {above: 128}, any: *held_in_16_bits}
    set: {block_n: 32}

  - name: 128 keys a step for decoding with small heads or FP8 pages, to fill a stage
    when:
      backend: cuda
      op: paged
      q_len: {max: 2}
      any: [{head_dim: {max: 64}}, {head_dim: {max: 128}, kv_dtype: float8_*, lacks: page_scales}]
    set: {block_n: 128}

  - name: 128 keys a step on a small grid, where each block has all of the shared memory
    when:
      backend: cuda
      op: paged
      head_dim: {max: 128}
      any:
        - {kv_len: {max: 512}, tiles_per_unit: {max: 1}}
        - {q_len: {above: 2, max: 256}, tiles_per_unit: {max: 1}}
        - {q_len: {above: 2, max: 32}, kv_len: {max: 1024}, has: gqa, tiles_per_unit: {max: 4}}
    set: {block_n: 128}

  - name: stream-K with small tiles for decoding, which bandwidth limits
    when:
      backend: cuda
      op: paged
      any: [{q_len: {max: 4}}, {q_len: {max: 16}, lacks: gqa}]
    set: {block_m: 16, block_n: 64, schedule: stream_k}

  - name: stream-K for a few new tokens, which bandwidth still limits
    when: {backend: cuda, op: paged, q_len: {max: 32}}
    set: {block_m: 64, block_n: 64, schedule: stream_k}

  - name: 64-row tiles for a small prefill, to use more compute units
    when: {backend: cuda, op: paged, kv_len: {max: 1024}, tiles_per_unit: {max: 1}}
    set: {block_m: 64}

  - name: stream-K for a few waves of prefill chunks over long caches, so that all blocks end together
    when:
      backend: cuda
      op: paged
      q_len: {max: 256}
      kv_len: {min: 4096}
      tiles_per_unit: {above: 2, max: 8}
    set: {schedule: stream_k}

  - name: 64 keys a step for a prefill with large heads, to fit a third stage
    when: {backend: cuda, op: paged, head_dim: {above: 128}}
    set: {block_n: 64}

  - name: 64 keys a step for qq_bias over FP8 pages, to leave it registers
    when: {backend: cuda, op: paged, has: qq_bias, kv_dtype: float8_*}
    set: {block_n: 64}

  - name: a long prefill's 8-bit keys are widened once, instead of by every tile that reads them
    when:
      <<: &widening {backend: cuda, arch: sm90, op: paged, lacks: mask_mod, kv_dtype: [float8_*, int8]}
      any: [{kv_len: {above: 512}}, {has: batch_invariant}]
    set: {max_widened_mib: 256}
  - name: three tiles of rows repay that copy with small heads or a scale for each key, which are slow to widen
    when: {<<: *widening, any: [{head_dim: {max: 64}}, {has: page_scales}]}
    set: {min_widened_rows: 384}
  - name: otherwise eight tiles of rows repay it
    when: *widening
    set: {min_widened_rows: 1024}

  - name: a share for each sequence where many heads straddle cache lines, to keep neighbours in step
    when:
      backend: cuda
      arch: sm90
      op: paged
      lacks: [gqa, batch_invariant]
      head_dim: {above: 64, below: 128}
      heads: {min: 16}
      batch: {min: 32}
      q_len: {max: 4}
      kv_len: {above: 1024}
    set: {kv_splits: 1}

  - name: default tiles for a prefill
    when: {backend: cuda, op: paged}
    set: {block_m: 128, block_n: 128, schedule: tiles}

  - name: 64-row tiles for MLA over an FP8 cache, so that it is widened as few times as may be
    when: {backend: cuda, op: mla_decode, kv_dtype: float8_*}
    set: {block_m: 64, block_n: 64, schedule: stream_k}

  - name: 64-row tiles for MLA with many heads, which share each latent key
    when:
      backend: cuda
      op: mla_decode
      any: [{heads: {above: 16}}, {heads: {above: 8}, q_len: {min: 2}}, {q_len: {min: 3}}]
    set: {block_m: 64, block_n: 64, schedule: stream_k}

  - name: 64-row tiles for MLA with more than eight rows, once the batch has about 32,000 keys
    when:
      backend: cuda
      op: mla_decode
      lacks: batch_invariant
      any:
        - {heads: {above: 8}, batch: {min: 8}, kv_len: {min: 4096}}
        - {heads: {above: 8}, batch: {min: 32}, kv_len: {min: 1024}}
        - {heads: {above: 4}, q_len: 2, batch: {min: 8}, kv_len: {min: 4096}}
        - {heads: {above: 4}, q_len: 2, batch: {min: 32}, kv_len: {min: 1024}}
    set: {block_m: 64, block_n: 32, schedule: stream_k}

  - name: small tiles for MLA with few heads, which bandwidth limits
    when: {backend: cuda, op: mla_decode}
    set: {block_m: 16, block_n: 32, schedule: stream_k}
