version: 1
description: Defaults for NVIDIA Ampere and Ada workstation cards (sm86, sm89). Reasoned, not measured.
rules:
  # cuDNN builds a graph for each new shape, which the growing keys of a decode loop never repay.
  - name: cuDNN's kernels are sized for these chips' smaller shared memory
    when: {arch: &chips [sm86, sm89], op: [forward, backward], q_len: {min: 128}}
    prefer: [sdpa, triton]
  - name: Triton's kernels serve every length with one compile
    when: {arch: *chips}
    prefer: [triton, sdpa]
