version: 1
description: Defaults for NVIDIA Blackwell. Reasoned, not measured.
rules:
  - name: FlashAttention-4 has Blackwell's kernels for what cuDNN cannot express
    when:
      arch: &datacentre [sm100, sm103]
      op: [forward, backward]
      q_len: {min: 128}
      any: [has: window, has: q_offset, has: softcap, has: sinks, has: varlen]
    prefer: [fa4]
  - name: cuDNN takes a mask that needs no gradient, as a bias
    when:
      arch: *datacentre
      op: [forward, backward]
      dtype: [float16, bfloat16]
      q_len: {min: 128}
      head_dim: {max: 128}
      value_dim: {max: 128}
      has: mask
      lacks: [mask_grad, window]
    prefer: [sdpa, triton]
  # cuDNN builds a graph for each new shape, which the growing keys of a decode loop never repay.
  # torch's other kernels skip no masked tile, and need bounds on packed lengths.
  - name: torch has cuDNN's kernels for Blackwell, and FlashAttention-2 where it prefers that
    when:
      arch: &chips ["sm10?", "sm11?", "sm12?"]
      op: [forward, backward]
      q_len: {min: 128}
      lacks: [mask, varlen]
    prefer: [sdpa, triton]
  - name: Triton's kernels serve every length with one compile
    when: {arch: *chips}
    prefer: [triton, sdpa]
