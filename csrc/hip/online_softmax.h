// The running softmax and output of the query rows that one wave holds.
#pragma once
#include "common/softmax.h"
#include "hip/matmul.h"
#include "hip/units.h"

namespace attnkit {

// T is the type of the values.
template <class T, int kBlocks, int kValueDim> class OnlineSoftmax {
  // A row's maximum is updated only when a score's weight would be 2^kRescaleThreshold times the
  // maximum's. Weights are scaled so that the maximum's is 2^kWeightExponent. A positive exponent
  // keeps small weights within the range of a narrow type. In bfloat16 no weight may exceed 1, or
  // huge values would overflow the float32 sums.
  static constexpr int kRescaleThreshold = sizeof(T) == 1 ? 0 : kFlushes<T> ? 4 : 8;
  static constexpr int kWeightExponent = sizeof(T) == 1   ? 7
                                         : kFlushes<T>    ? 10
                                         : kSame<T, bf16> ? -kRescaleThreshold
                                                          : 0;
  static constexpr float kInverseWeightScale =
      kWeightExponent < 0 ? 1 << -kWeightExponent : 1.0f / (1 << kWeightExponent);

  // FP8 weights span only a factor of 2^17. Keys further below the maximum would get no weight,
  // although very many of them together can outweigh it. So when a whole tile lies kLargestGap
  // below a row's `max`, that moves down, to at most kLargestDrop below the true maximum.
  static constexpr bool kLowersMax = sizeof(T) == 1;
  static constexpr float kLargestGap = 7, kHeadroom = 2, kLargestDrop = 14;
  static constexpr int kQuads = kDepth<T> / kLines; // in a step of P V
  using Pair = Vector<float, 2>;

public:
  Product<kBlocks, kValueDim> output;

  using Maxima = Vector<float, kBlocks>;

  // What is computed from a tile's scores before they are compared with the running maxima. With
  // kEarly that includes the weights for the first step of P V. They assume that the maxima stay as
  // they are, and are computed again in the rare case that one moves.
  template <int kKeys, bool kEarly> struct TileState {
    Maxima lane_max; // the largest of this lane's entries in each row
    Operand<T, kBlocks, kKeys> weights;
    Pair sums[kBlocks];
  };

  // Fills in one stage's share of a `TileState`. It is called between the MFMAs of Q K^T.
  // `drop(block, part, weights)` applies dropout.
  template <int kKeys, bool kEarly, class Drop>
  DEVICE void begin_tile(TileState<kKeys, kEarly> &state, const Product<kBlocks, kKeys> &scores,
                         Units units, Drop drop, Stage stage = {1, 1}) const {
    constexpr int kParts = kKeys / kLines;
    const int first = stage.after(0, kParts);
    UNROLL for (int i = 0; i < kParts * kBlocks; i++) {
      const int part = i / kBlocks, block = i % kBlocks, ready = stage.after(part, kParts);
      const Quad x = scores[block][part];
      if (stage.index == ready) {
        const float tile_max =
            fast_max(fast_max(part ? state.lane_max[block] : -infinity(), x[0]), x[1]);
        state.lane_max[block] = pinned(fast_max(fast_max(tile_max, x[2]), x[3]));
      }
      const int spread = first + i * (stage.count - first) / (kQuads * kBlocks);
      if (kEarly && part < kQuads && stage.index == greater(ready, spread)) {
        const Quad weights = exponentiate(x, block, units);
        [[clang::always_inline]] set_operand<Weight<T>>(state.weights[block], part,
                                                        drop(block, part, weights));
        const Pair sum = weights.lo + weights.hi;
        state.sums[block] = pinned(part ? state.sums[block] + sum : sum);
        if (part == kQuads - 1)
          state.weights[block][0] = pinned(state.weights[block][0]);
      }
    }
  }

  // Whether every score of the wave weighs less than 2^`margin` of its row's maximum.
  template <int kParts>
  DEVICE bool all_below(const Registers<Quad, kBlocks, kParts> &scores, Maxima lane_max,
                        Units units, float margin) const {
    bool below = true;
    UNROLL for (int block = 0; block < kBlocks; block++) {
      const float max = kLowersMax ? true_maxima_[block] : rows_[block].max;
      below &= (units.score(lane_max[block]) - max) * kLog2E < margin;
    }
    if (ballot(!below))
      return false;
    Quad total = 0; // a maximum overlooks NaN, and a sum does not
    UNROLL for (int i = 0; i < kBlocks * kParts; i++) { total += scores[i / kParts][i % kParts]; }
    return !ballot(__builtin_isnan(total[0] + total[1] + total[2] + total[3]));
  }

  // Follows `begin_tile`. Lanes exchange maxima only if one has passed the threshold. Without
  // kEarly it also makes all of the weights.
  template <int kKeys, bool kEarly, class Drop>
  DEVICE void update(TileState<kKeys, kEarly> &state, Product<kBlocks, kKeys> &scores, Units units,
                     Drop drop) {
    const Maxima lane_max = state.lane_max;
    bool grown = false, too_low = false;
    UNROLL for (int block = 0; block < kBlocks; block++) {
      grown |= lane_max[block] > limits_[block];
      if constexpr (kLowersMax)
        too_low |= !on_every_line(lane_max[block] >= floors_[block]);
      if constexpr (kFlushes<T>)
        lane_maxima_[block] = fast_max(lane_maxima_[block], lane_max[block]);
    }
    if (unlikely((ballot(grown) != 0) | too_low)) {
      update_maxima(scores, lane_max, units);
      if constexpr (kEarly)
        begin_tile(state, scores, units, drop);
    }
    if constexpr (!kEarly) {
      UNROLL for (int i = 0; i < kBlocks * kKeys / kLines; i++) {
        const int block = i % kBlocks, part = i / kBlocks;
        keep(state.weights, block, part, exponentiate(scores[block][part], block, units), drop);
      }
      keep_order();
    }
  }

  // With kEarly, this is called between the MFMAs of P V. While those use one fragment of the
  // weights, it computes the next.
  template <int kKeys, bool kEarly, class Drop>
  DEVICE void exponentiate_rest(TileState<kKeys, kEarly> &state, Product<kBlocks, kKeys> &scores,
                                Units units, Drop drop, Stage stage) {
    constexpr int kSteps = kKeys / kDepth<T>;
    const int stages = stage.count / kSteps, step = stage.index / stages + 1;
    // Each part is two pieces of work, so that they spread evenly.
    if (kEarly && step < kSteps)
      Stage{stage.index % stages, stages}.share(2 * kQuads * kBlocks, [&](int piece) {
        const int block = piece / 2 / kQuads, part = step * kQuads + piece / 2 % kQuads;
        Quad &x = scores[block][part];
        if (piece % 2 == 0)
          x = exponentiate(x, block, units);
        else
          keep(state.weights, block, part, x, drop);
      });
    if (kEarly && stage.is_last())
      UNROLL for (int block = 0; block < kBlocks; block++) { sums_[block] += state.sums[block]; }
  }

  // After the last tile: adds up the sums of the lanes that share a row.
  DEVICE void close() {
    UNROLL for (int block = 0; block < kBlocks; block++) {
      rows_[block].sum = line_sum(sums_[block][0] + sums_[block][1]) * kInverseWeightScale;
    }
  }

  // The functions from here on may be called only after `close`. Multiply a block of `output` by
  // the factor that `finish` returns.
  DEVICE RowResult finish(int block, float sink = -infinity()) const {
    RowResult result = SoftmaxRow(rows_[block]).finish(sink);
    result.factor *= kInverseWeightScale;
    return result;
  }

  // With kFlushes: the largest share of its row that one of this lane's keys has.
  DEVICE float largest_weight(int block, Units units) const {
    const SoftmaxRow &row = rows_[block];
    return exp_difference(units.score(lane_maxima_[block]), row.base()) * fast_reciprocal(row.sum);
  }

private:
  DEVICE Quad exponentiate(Quad scores, int block, Units units) const {
    Quad exponents;
    exponents.lo = scores.lo * units.to_log2 + shifts_[block];
    exponents.hi = scores.hi * units.to_log2 + shifts_[block];
    return fast_exp2(exponents);
  }

  // Adds a part's weights to the sum, and puts those that dropout keeps in the operand.
  template <class Weights, class Drop>
  DEVICE void keep(Weights &operand, int block, int part, Quad x, Drop drop) {
    [[clang::always_inline]] set_operand<Weight<T>>(operand[block], part, drop(block, part, x));
    sums_[block] += x.lo + x.hi;
  }

  template <int kParts>
  DEVICE void update_maxima(Registers<Quad, kBlocks, kParts> &scores, Maxima lane_max,
                            Units units) {
    UNROLL for (int block = 0; block < kBlocks; block++) {
      SoftmaxRow &row = rows_[block];
      const float tile_max = units.score(line_max(lane_max[block]));
      const float factor = kLowersMax ? move_max(block, tile_max, units) : row.raise(tile_max);
      UNROLL for (Quad &sum : output.parts[block]) { sum *= factor; }
      sums_[block] *= factor;
      // A large maximum must be subtracted before the score is scaled, which the main loop does not
      // do. So such a row gets a limit of -inf, which brings it here for every tile.
      const bool large = is_large(row.base());
      shifts_[block] =
          pinned(Pair(large ? kWeightExponent : kWeightExponent - row.base() * kLog2E));
      limits_[block] =
          large ? -infinity() : (row.max + kRescaleThreshold * kLn2) * units.from_score;
      if (unlikely(ballot(large))) {
        UNROLL for (int i = 0; i < 4 * kParts; i++) {
          const float x = scores[block][i / 4][i % 4];
          scores[block][i / 4][i % 4] = large ? (units.score(x) - row.max) * units.from_score : x;
        }
      }
    }
  }

  // As `SoftmaxRow::raise`, but it also moves down.
  DEVICE float move_max(int block, float tile_max, Units units) {
    SoftmaxRow &row = rows_[block];
    true_maxima_[block] = fast_max(true_maxima_[block], tile_max);
    const float before = row.max, deepest = true_maxima_[block] - kLargestDrop;
    const bool too_low = tile_max < before - kLargestGap && tile_max > -infinity();
    row.max = too_low ? fast_max(tile_max + kHeadroom, deepest) : fast_max(before, tile_max);
    floors_[block] = row.max > deepest ? (row.max - kLargestGap) * units.from_score : -infinity();
    return exp_difference(before, row.base());
  }

  SoftmaxRow rows_[kBlocks];         // `close` fills in their sums
  Pair sums_[kBlocks] = {};          // of this lane's weights
  Pair shifts_[kBlocks] = {};        // an entry's weight is exp2(entry * to_log2 + shift)
  Maxima limits_ = -infinity();      // an entry above this calls for `update_maxima`
  Maxima lane_maxima_ = -infinity(); // with kFlushes: this lane's largest entry
  Maxima true_maxima_ = -infinity(), floors_ = -infinity(); // with kLowersMax
};

} // namespace attnkit
