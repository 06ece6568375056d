version: 1
description: Defaults for NVIDIA A100 and A30. Reasoned, not measured.
rules:
  # cuDNN builds a graph for each new shape, which the growing keys of a decode loop never repay.
  - name: cuDNN's hand-scheduled kernels lead on long plain calls
    when: {arch: &chips [sm80, sm87], op: [forward, backward], q_len: {min: 128}}
    prefer: [sdpa, triton]
  - name: Triton's kernels serve every length with one compile
    when: {arch: *chips}
    prefer: [triton, sdpa]
