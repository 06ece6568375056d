// The online softmax of a thread's two rows.
//
// Most tiles leave a row's maximum about where it was, so it is not looked for. The weights are
// worked out against the old one, and only if they come out too large is the tile done again.
#pragma once
#include "common/softmax.h"
#include "cuda/tiles.cuh"

namespace attnkit {

// Without kSums the caller adds the weights up, and hands their totals to `finish`.
template <bool kSums = true> class TileSoftmax {
public:
  // Turns scores into unnormalised weights, and brings `earlier` tiles to the same scale. A row's
  // scores are `scores * unit + bias` in base 2.
  template <int kColumns, class Weights, class... Earlier>
  DEVICE void weigh(Accumulator<kColumns> &scores, float unit, const float (&bias)[2],
                    Weights &weights, Earlier &...earlier) {
    float sums[2];
    if (!settled_ ||
        !attempt(scores, unit, {bias[0] - rows_[0].max, bias[1] - rows_[1].max}, weights, sums)) {
      float factors[2];
      bool calm = true;
      FOR_UNROLLED (half, 2) {
        const float highest = quad_max(peak(scores, half) * unit + bias[half]);
        factors[half] = rows_[half].raise(highest + kLift);
        calm &= rows_[half].max > -infinity() && !(factors[half] > 0 && factors[half] < kSteep);
      }
      settled_ = __all_sync(kAllLanes, calm);
      (earlier.scale_rows(factors), ...);
      attempt(scores, unit, {bias[0] - rows_[0].base(), bias[1] - rows_[1].base()}, weights, sums);
    }
    if constexpr (kSums)
      FOR_UNROLLED (half, 2)
        rows_[half].sum += sums[half];
  }

  DEVICE RowResult finish(int half, float sink) {
    return finish(half, sink, quad_sum(rows_[half].sum));
  }
  DEVICE RowResult finish(int half, float sink, float total) {
    rows_[half].sum = total;
    return rows_[half].finish(sink);
  }

private:
  // Weights may reach 2^15 times that of the maximum, which float16 still holds. Without sums to
  // show it, they are scaled down to end at 2, which sets the top bit of a bfloat16's exponent.
  static constexpr float kLargestSum = 0x1p15f, kLift = kSums ? 0.0f : 14.0f;
  static constexpr u32 kTopExponentBits = 0x40004000;
  // A maximum that has just grown by this much, as under ALiBi, is likely to go on growing.
  static constexpr float kSteep = 0x1p-8f;

  // Whether the whole warp's weights are in range. A NaN is not.
  template <int kColumns, class Element>
  DEVICE static bool attempt(Accumulator<kColumns> &scores, float unit, const float (&shift)[2],
                             Fragments<Element, kColumns> &weights, float (&sums)[2]) {
    u32 bits = 0;
    FOR_UNROLLED (pair, kColumns / 8)
      FOR_UNROLLED (half, 2) {
        const float low = fast_exp2(scores.at(half, 2 * pair) * unit + shift[half]);
        const float high = fast_exp2(scores.at(half, 2 * pair + 1) * unit + shift[half]);
        sums[half] = (pair ? sums[half] + low : low) + high;
        bits |= weights.at(half, pair) = Element::pack(low, high);
      }
    return __all_sync(kAllLanes, kSums ? (sums[0] <= kLargestSum) & (sums[1] <= kLargestSum)
                                       : !(bits & kTopExponentBits));
  }

  template <class Tile> DEVICE static float peak(Tile &scores, int half) {
    float partial[2] = {scores.at(half, 0), scores.at(half, 1)};
    FOR_UNROLLED (i, Tile::kSlots - 2)
      partial[i % 2] = fmaxf(partial[i % 2], scores.at(half, i + 2));
    return fmaxf(partial[0], partial[1]);
  }

  SoftmaxRow rows_[2];
  bool settled_ = false; // whether the maxima are worth keeping for the next tile
};

} // namespace attnkit
