// Adds up the gradients of the tensors that a score function captured.
//
// With a clamped bias table or a slope for each head, most pairs add to the same entry. So a lane
// keeps a running sum while the entry stays the same, and does an atomic add only when it changes.
#pragma once
#include "hip/dense/variant.h"

namespace attnkit {

class CapturedGradients {
public:
  // Every sum is multiplied by `factor`.
  DEVICE explicit CapturedGradients(float factor) : factor_(factor) {}

  DEVICE void add(int gradient, int block, float *address, float amount) {
    runs_[gradient * kBlocks + block].add(
        address, amount, [&](float *to, float sum) { atomic_add(to, sum * factor_); });
  }

  // Where the whole wave is on one entry, one lane adds for all.
  DEVICE void finish() const {
    UNROLL for (int i = 0; i < Hook::kGradients * kBlocks; i++) {
      const u64 address = u64(runs_[i].address);
      const u32 low = __builtin_amdgcn_readfirstlane(u32(address));
      const u32 high = __builtin_amdgcn_readfirstlane(u32(address >> 32));
      const bool shared = !ballot(address != (u64(high) << 32 | low));
      const float sum = shared ? wave_sum(runs_[i].sum) : runs_[i].sum;
      if (sum != 0.0f && (!shared || lane_index() == 0))
        atomic_add(runs_[i].address, sum * factor_);
    }
  }

private:
  float factor_;
  GradientRun runs_[greater(Hook::kGradients * kBlocks, 1)];
};

} // namespace attnkit
