// The online softmax of a thread's two rows.
#pragma once
#include "common/softmax.h"
#include "cuda/tiles.cuh"

namespace attnkit {

class TileSoftmax {
public:
  // Turns scores into unnormalised weights. Each row's scores are `scores * unit + bias` in base 2.
  template <int kColumns>
  DEVICE void weigh(Accumulator<kColumns> &scores, float unit, const float (&bias)[2]) {
    constexpr int kSlots = kColumns / 4;
    float highest[2];
    FOR_UNROLLED (half, 2) {
      float partial[2] = {scores.at(half, 0), scores.at(half, 1)};
      FOR_UNROLLED (i, kSlots - 2)
        partial[i % 2] = fmaxf(partial[i % 2], scores.at(half, i + 2));
      highest[half] = fmaxf(partial[0], partial[1]) * unit + bias[half];
    }
    raised_ = __any_sync(kAllLanes, (highest[0] > rows_[0].max + kHeadroom) |
                                        (highest[1] > rows_[1].max + kHeadroom));
    if (raised_)
      FOR_UNROLLED (half, 2)
        factors_[half] = rows_[half].raise(quad_max(highest[half]));
    FOR_UNROLLED (half, 2) {
      const float shift = bias[half] - rows_[half].base();
      FOR_UNROLLED (slot, kSlots) {
        scores.at(half, slot) = fast_exp2(scores.at(half, slot) * unit + shift);
        rows_[half].sum += scores.at(half, slot);
      }
    }
  }

  // Brings what was accumulated before the last `weigh` to its scale.
  template <int kColumns> DEVICE void rescale(Accumulator<kColumns> &values) const {
    if (raised_)
      values.scale_rows(factors_);
  }

  DEVICE RowResult finish(int half, float sink) {
    rows_[half].sum = quad_sum(rows_[half].sum);
    return rows_[half].finish(sink);
  }

private:
  // Weights may reach 2^kHeadroom before the maximum moves, so most tiles rescale nothing.
  static constexpr float kHeadroom = 6.0f;

  SoftmaxRow rows_[2];
  float factors_[2];
  bool raised_;
};

} // namespace attnkit
