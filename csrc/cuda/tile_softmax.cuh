// The online softmax of a thread's two rows.
//
// Most tiles leave a row's maximum about where it was, so it is not looked for. The weights are
// worked out against the old one, and only if they come out too large is the tile done again.
#pragma once
#include "common/softmax.h"
#include "cuda/formats.cuh"
#include "cuda/tiles.cuh"

namespace attnkit {

// A bias that is not in the tile: a score is `entry * to_score + slope * (start + diagonal)`.
struct LinearBias {
  float to_score, slope, start;
};

// A tile's entries times a positive `to_log2` are its scores as logarithms to base 2.
// Without kSums the caller adds the weights up, and hands their totals to `finish`.
// Without kHoldsShifts it saves two registers, and each tile starts one instruction later.
template <class Element, bool kSums = true, bool kHoldsShifts = true> class TileSoftmax {
public:
  // Turns scores into unnormalised weights, and brings `earlier` tiles to the same scale.
  template <int kColumns, class... Earlier>
  DEVICE void weigh(Accumulator<kColumns> &scores, float to_log2,
                    Fragments<Element, kColumns> &weights, Earlier &...earlier) {
    const auto exponent = [&](int half, int slot) {
      return fast_fma(scores.at(half, slot), to_log2, shift(half, to_log2));
    };
    float sums[2];
    if (!settled_ || !attempt(exponent, weights, sums))
      start_over(scores, to_log2, weights, sums, earlier...);
    add(sums);
  }

  // The same with a bias still to add. The maxima are then kept as scores.
  template <int kColumns, class... Earlier>
  DEVICE void weigh(Accumulator<kColumns> &scores, float to_log2, LinearBias bias,
                    Fragments<Element, kColumns> &weights, Earlier &...earlier) {
    const auto exponent = [&](int half, int slot) {
      const float slope = bias.slope * kLog2E;
      const float start = fast_fma(slope, bias.start + diagonal(half, 0), shift(half, kLog2E));
      return fast_fma(scores.at(half, slot), to_log2, fast_fma(slope, slot_column(slot), start));
    };
    float sums[2];
    if (!settled_ || !attempt(exponent, weights, sums)) {
      FOR_UNROLLED (half, 2)
        FOR_UNROLLED (slot, kColumns / 4)
          scores.at(half, slot) = fast_fma(bias.slope, bias.start + diagonal(half, slot),
                                           rounded_product(scores.at(half, slot), bias.to_score));
      start_over(scores, kLog2E, weights, sums, earlier...);
    }
    add(sums);
  }

  // Makes the next tile look for its maxima.
  DEVICE void unsettle() { settled_ = false; }

  DEVICE float total(int half) const { return quad_sum(sums_[half]); }

  // `to_score` turns a maximum into a score. `sink` is one float, or nothing.
  template <class... Sink>
  DEVICE RowResult finish(int half, float to_score, float total, Sink... sink) const {
    SoftmaxRow row{rounded_product(max_[half], to_score), total * (1 << kLift)};
    RowResult result = row.finish(sink...);
    result.factor *= 1 << kLift;
    return result;
  }

private:
  // Weights may reach 2^15 times that of the old maximum, which float16 still holds. In bfloat16,
  // whose values can overflow the float32 sums, that maximum weighs 2^-kLift and none passes 1.
  // Without sums to show it they end at 2, which sets the top bit of a bfloat16's exponent.
  static constexpr int kLift = kSame<Element, Float16> ? 0 : kSums ? 15 : 14;
  static constexpr float kLargestSum = 1 << (15 - kLift);
  static constexpr u32 kTopExponentBits = 0x40004000;
  // A maximum that has just grown by this much, as under ALiBi, is likely to go on growing.
  static constexpr float kSteep = 0x1p-8f;

  // What the multiply-add subtracts, once the maxima have settled.
  DEVICE float shift(int half, float to_log2) const {
    return kHoldsShifts ? shifts_[half] : fast_fma(max_[half], -to_log2, -kLift);
  }

  // Finds the maxima. It subtracts them before it multiplies, which is exact at any size.
  template <int kColumns, class... Earlier>
  DEVICE void start_over(Accumulator<kColumns> &scores, float to_log2,
                         Fragments<Element, kColumns> &weights, float (&sums)[2],
                         Earlier &...earlier) {
    float factors[2], bases[2];
    bool calm = true;
    FOR_UNROLLED (half, 2) {
      const float before = max_[half];
      max_[half] = fmaxf(before, quad_max(peak(scores, half)));
      // A row that has seen no key must not compute inf - inf.
      bases[half] = max_[half] == -infinity() ? 0.0f : max_[half];
      factors[half] = fast_exp2((before - bases[half]) * to_log2);
      sums_[half] *= factors[half];
      shifts_[half] = fast_fma(bases[half], -to_log2, -kLift);
      calm &= fabsf(max_[half] * to_log2) <= kLargeScore * kLog2E &&
              !(factors[half] > 0 && factors[half] < kSteep);
    }
    settled_ = __all_sync(kAllLanes, calm);
    (earlier.scale_rows(factors), ...);
    const auto exponent = [&](int half, int slot) {
      return fast_fma(scores.at(half, slot) - bases[half], to_log2, -kLift);
    };
    attempt(exponent, weights, sums);
  }

  // Whether the whole warp's weights are in range. A NaN is not.
  template <int kColumns, class Exponent>
  DEVICE static bool attempt(Exponent exponent, Fragments<Element, kColumns> &weights,
                             float (&sums)[2]) {
    u32 bits = 0;
    FOR_UNROLLED (pair, kColumns / 8)
      FOR_UNROLLED (half, 2) {
        const float low = fast_exp2(exponent(half, 2 * pair));
        const float high = fast_exp2(exponent(half, 2 * pair + 1));
        sums[half] = (pair ? sums[half] + low : low) + high;
        bits |= weights.at(half, pair) = Element::pack(low, high);
      }
    return __all_sync(kAllLanes, kSums ? (sums[0] <= kLargestSum) & (sums[1] <= kLargestSum)
                                       : !(bits & kTopExponentBits));
  }

  DEVICE void add(const float (&sums)[2]) {
    if constexpr (kSums)
      FOR_UNROLLED (half, 2)
        sums_[half] += sums[half];
  }

  template <class Tile> DEVICE static float peak(Tile &scores, int half) {
    float partial[2] = {scores.at(half, 0), scores.at(half, 1)};
    FOR_UNROLLED (i, Tile::kSlots - 2)
      partial[i % 2] = fmaxf(partial[i % 2], scores.at(half, i + 2));
    return fmaxf(partial[0], partial[1]);
  }

  float max_[2] = {-infinity(), -infinity()}, sums_[2] = {};
  float shifts_[2];
  bool settled_ = false; // whether the maxima are worth keeping for the next tile
};

} // namespace attnkit
