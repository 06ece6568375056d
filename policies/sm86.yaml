version: 1
description: Defaults for NVIDIA cards with 99 KiB of shared memory (sm86, sm89, sm120, sm121). Not measured on these chips.
rules:
  # With few queries the host's time counts most, and Triton's launches are prepared.
  # Triton keeps masks and packed batches: torch's kernels skip no masked tile, and need bounds on the lengths.
  - name: native kernels, then torch's, which are sized for this shared memory
    when:
      arch: &chips [sm86, sm89, sm120, sm121]
      op: [forward, backward]
      q_len: {min: 128}
      lacks: [mask, varlen]
    prefer: [cuda, sdpa, triton]
  - name: native kernels, then Triton's
    when: {arch: *chips}
    prefer: [cuda, triton, sdpa]
