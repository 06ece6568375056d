version: 1
description: Defaults for NVIDIA Hopper. Measured on an H200 and an H100.
# Knobs that no rule sets go to the variant that sm90-timings.csv makes the fastest for the call.
rules:
  - name: triton for a few queries over many keys, since only it splits the keys under these options
    when:
      arch: sm90
      op: forward
      q_len: {max: 16}
      kv_len: {above: 2048}
      any:
        - has: mask
        - has: mask_mod
        - has: score_mod
        - has: alibi
        - has: varlen
        - has: dropout
        - head_dim: {above: 256}
        - value_dim: {above: 256}
    prefer: [triton, cuda, sdpa]
  - name: no cuda for few FP8 queries, which would not repay its 16-bit copy of V
    when: {arch: sm90, op: forward, dtype: float8_*, q_len: {max: 128}}
    avoid: [cuda]
  - name: native kernels first
    when: {arch: sm90}
    prefer: [cuda, triton, sdpa]

  # A decode loop has a new length at each step, and would wait for an estimate each time.
  - name: stream-K with 16-row tiles for decoding from a long cache, which bandwidth limits
    when:
      arch: sm90
      backend: cuda
      op: forward
      q_len: {max: 2}
      any: [{kv_len: {above: 1024}}, {has: gqa, kv_len: {above: 256}, tiles_per_unit: {min: 4}}]
    set: {schedule: stream_k, block_m: 16, block_n: 128, prefetch: true}
  - name: plain tiles for decoding from a short cache, where the launch takes most of the time
    when: {arch: sm90, backend: cuda, op: forward, q_len: {max: 2}, kv_len: {above: 128}}
    set: {schedule: tiles, block_m: 64, block_n: 128, prefetch: true}
  - name: plain tiles for a few queries on a small grid, where the launch takes most of the time
    when:
      arch: sm90
      backend: cuda
      op: forward
      q_len: {max: 64}
      kv_len: {max: 1024}
      tiles_per_unit: {max: 2}
    set: {schedule: tiles}
  - name: stream-K with the largest tiles for a chunk of queries over a long GQA cache
    when:
      arch: sm90
      backend: cuda
      op: forward
      has: gqa
      lacks: [window, mask, mask_mod, score_mod, alibi, varlen, dropout]
      head_dim: {above: 96, max: 128}
      q_len: {above: 32, max: 128}
      kv_len: {above: 12000}
      tiles_per_unit: {min: 0.2, max: 1}
    set: {schedule: stream_k, block_m: 128, block_n: 128}

  - name: small tiles for a short sequence with a window and softcap, to waste less at the window's edges
    when:
      arch: sm90
      backend: cuda
      op: forward
      has: [window, softcap]
      head_dim: {above: 64, max: 128}
      q_len: {above: 256}
      kv_len: {max: 4096}
    set: {block_m: 64, block_n: 64}
  - name: three warpgroups for a long sequence with a window and softcap, to overlap more of the tanh
    when:
      arch: sm90
      backend: cuda
      op: forward
      has: [window, softcap]
      lacks: [mask, mask_mod, varlen, dropout]
      dtype: [bf16, fp16]
      head_dim: 128
      value_dim: 128
      q_len: {above: 4096}
      tiles_per_unit: {min: 16}
    set: {block_m: 192, block_n: 64}
  - name: 64x64 tiles for a short sequence with a bias, to leave room for a third stage of it
    when:
      arch: sm90
      backend: cuda
      op: forward
      has: float_mask
      lacks: padding_mask
      head_dim: {above: 32, max: 64}
      q_len: {above: 64}
      kv_len: {above: 128, max: 512}
    set: {block_m: 64, block_n: 64}
  - name: two query heads to a block for short packed causal sequences, so that they share each load of their keys
    when:
      arch: sm90
      backend: cuda
      op: forward
      has: [varlen, causal]
      lacks: [mask_mod, score_mod, alibi, dropout, scales]
      dtype: [bf16, fp16]
      group_size: [2, 4, 6, 8, 10, 12, 14, 16, 20, 24, 32]
      head_dim: {above: 64, max: 128}
      q_len: {above: 128, max: 2048}
      kv_len: {max: 2048}
    set: {schedule: grouped, block_m: 128, block_n: 64}
  - name: 64x64 tiles for short packed causal sequences, to waste less at their ends
    when: {backend: cuda, op: [forward, backward], has: [varlen, causal], head_dim: {max: 128}, q_len: {above: 64, max: 512}, kv_len: {max: 512}}
    set: {block_m: 64, block_n: 64}
  - name: 128x128 tiles under a window, a mask or packing, whose skipped keys the estimate cannot count
    when:
      arch: sm90
      backend: cuda
      op: forward
      q_len: {above: 256}
      kv_len: {above: 256}
      tiles_per_unit: {min: 4}
      head_dim: {above: 64}
      any: [{has: window}, {has: mask}, {has: mask_mod}, {has: varlen}]
    set: {block_m: 128, block_n: 128, schedule: tiles}
  - name: 128x128 tiles for a BlockMask, to line up with its usual blocks
    when: {arch: sm90, backend: cuda, op: forward, has: block_mask, q_len: {above: 256}}
    set: {block_m: 128, block_n: 128}
  - name: 64-row tiles on a small grid, to waste less at the edges of a window or a packed sequence
    when:
      arch: sm90
      backend: cuda
      op: forward
      head_dim: {max: 128}
      tiles_per_unit: {below: 4}
      any: [{has: window}, {has: varlen}]
    set: {block_m: 64}
  - name: no paired schedule under a window, a mask or packing, where pairs of tiles take unequal times
    when:
      arch: sm90
      backend: cuda
      op: [forward, backward]
      any: [{has: window}, {has: mask}, {has: mask_mod}, {has: varlen}]
    set: {schedule: tiles}

  - name: a separate dQ pass for a single tile, where summing dQ in float32 would cost more
    when: {arch: sm90, backend: cuda, op: backward, q_len: {max: 64}, kv_len: {max: 64}}
    set: {backward: split}
  - name: a separate dQ pass for many causal sequences of about 1,000 tokens, whose float32 sums would saturate an H100's memory
    when:
      arch: sm90
      backend: cuda
      op: backward
      has: causal
      lacks: [window, mask, mask_mod, score_mod, varlen, dropout, softcap, alibi]
      head_dim: {above: 96, max: 128}
      q_len: {above: 512}
      kv_len: {max: 1280}
      tiles_per_unit: {min: 20}
    set: {backward: split}
  - name: no paired schedule for the backward pass of wide heads on a small grid, whose passes overlap
    when:
      arch: sm90
      backend: cuda
      op: backward
      head_dim: {above: 128, max: 256}
      q_len: {above: 64}
      tiles_per_unit: {max: 2}
    set: {schedule: tiles}

  # The table ends at head dim 256.
  - name: 64-row tiles for head dims above 256 with few queries, to use more compute units
    when:
      arch: sm90
      backend: cuda
      op: forward
      head_dim: {above: 256}
      any: [{q_len: {max: 64}}, {tiles_per_unit: {max: 1}}]
    set: {block_m: 64}
  - name: paired causal tiles for head dims above 384, where two waves then become one
    when:
      arch: sm90
      backend: cuda
      op: forward
      has: causal
      head_dim: {above: 384}
      q_len: {above: 256}
      tiles_per_unit: {above: 1, max: 2}
    set: {block_m: 64, block_n: 96, prefetch: false, schedule: paired}
  - name: a separate dQ pass for head dims above 256, which leave no registers to fuse it
    when:
      arch: sm90
      backend: cuda
      op: backward
      any: [{head_dim: {above: 256}}, {value_dim: {above: 256}}]
    set: {backward: split}
  - name: the paired schedule for causal head dims above 256, since the L2 cache holds only one head
    when: {arch: sm90, backend: cuda, op: backward, has: causal, head_dim: {above: 256}}
    set: {schedule: paired}
