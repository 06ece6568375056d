version: 1
description: Defaults for NVIDIA A100 and A30. Not measured on these chips.
rules:
  # With few queries the host's time counts most, and Triton's launches are prepared.
  # Triton keeps masks and packed batches: torch's kernels skip no masked tile, and need bounds on the lengths.
  - name: native kernels, then torch's, which were written for these chips
    when:
      arch: &chips [sm80, sm87]
      op: [forward, backward]
      q_len: {min: 128}
      lacks: [mask, varlen]
    prefer: [cuda, sdpa, triton]
  - name: native kernels, then Triton's
    when: {arch: *chips}
    prefer: [cuda, triton, sdpa]
