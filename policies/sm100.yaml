version: 1
description: Defaults for NVIDIA Blackwell. Reasoned, not measured.
rules:
  # cuDNN builds a graph for each new shape, which the growing keys of a decode loop never repay.
  - name: only cuDNN has kernels written for Blackwell's tensor cores
    when: {arch: &chips ["sm10?", "sm11?", "sm12?"], op: [forward, backward], q_len: {min: 128}}
    prefer: [sdpa, triton]
  - name: Triton's kernels serve every length with one compile
    when: {arch: *chips}
    prefer: [triton, sdpa]
