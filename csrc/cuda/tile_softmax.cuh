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
    raised_ = !bound_is_tight_ ||
              outgrown(bound(scores, 0) * unit + bias[0], bound(scores, 1) * unit + bias[1]);
    if (raised_) {
      const float highest[2] = {peak(scores, 0) * unit + bias[0], peak(scores, 1) * unit + bias[1]};
      raised_ = outgrown(highest[0], highest[1]);
      if (raised_) {
        FOR_UNROLLED (half, 2)
          factors_[half] = rows_[half].raise(quad_max(highest[half]));
        bound_is_tight_ = !outgrown(0.0f, 0.0f);
      }
    }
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

  template <class Tile> DEVICE static float peak(Tile &scores, int half) {
    float partial[2] = {scores.at(half, 0), scores.at(half, 1)};
    FOR_UNROLLED (i, Tile::kSlots - 2)
      partial[i % 2] = fmaxf(partial[i % 2], scores.at(half, i + 2));
    return fmaxf(partial[0], partial[1]);
  }
  // The greater of the peak and zero, in half the instructions: positive floats sort as their
  // bits do, and Hopper takes the maximum of three integers at once.
  template <class Tile> DEVICE static float bound(Tile &scores, int half) {
    int bits = 0;
    FOR_UNROLLED (slot, Tile::kSlots)
      bits = greater(bits, __float_as_int(scores.at(half, slot)));
    return __int_as_float(bits);
  }
  DEVICE bool outgrown(float first, float second) const {
    return __any_sync(kAllLanes,
                      (first > rows_[0].max + kHeadroom) | (second > rows_[1].max + kHeadroom));
  }

  SoftmaxRow rows_[2];
  float factors_[2];
  bool raised_;
  bool bound_is_tight_ = false; // whether a score of zero would leave the maxima as they are
};

} // namespace attnkit
