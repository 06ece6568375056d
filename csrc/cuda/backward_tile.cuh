// Every pass of the backward: a block keeps one pair of tiles and streams the other pair past it.
//
//   owns      resident   streamed   S       dP       kScoreGradient   kValueGradient   kFused
//   keys      K, V       Q, dO      K Q^T   V dO^T   dK += dS Q       dV += P dO       dQ += dS^T K
//   queries   Q, dO      K, V       Q K^T   dO V^T   dQ += dS K
//
// "Head" tiles (Q, K) have kHeadDim columns and "value" tiles (V, dO) have kValueDim.
// With kDeltas, a block that owns queries adds each row's sum of P dP to its delta in place of dQ.
// With kRemainders, it finds the `lse_remainder` of rows with a large LSE, and skips other tiles.
// Registers hold kHeadSlice or kValueSlice columns of a gradient: a wider one takes two launches.
//
// This is what the kernels of all chips do to 64 of the resident rows, apart from their matmuls.
#pragma once
#include "cuda/tile_gradients.cuh"

namespace attnkit {

struct Arguments {
  const Input &own_head, &own_value, &streamed_head, &streamed_value;
  const Shape &shape;
  const Schedule &schedule;
  const Scoring &scoring;
  const Mask &mask, &d_mask;
  const MaskTiles &mask_tiles;
  const Captured &captured;
  const RowScratch &scratch;
  const Rows &d_head, &d_value;
  float scale;
  int slice;

  DEVICE void fill_results_with_nan() const {
    const int tokens = Config::kOwnsKeys ? shape.kv_len : shape.q_len;
    if constexpr (Config::kScoreGradient)
      fill_with_nan(d_head, schedule.heads_per_batch, tokens);
    if constexpr (Config::kValueGradient)
      fill_with_nan(d_value, schedule.heads_per_batch, tokens);
  }
};

// What a step makes of S and dP.
struct StepTerms {
  ScoreTile capped;
  ScoreFragments weights, d_scores; // P and dS, for the matmuls
};

// Whether a pass gives one sum for each row, and no gradient.
constexpr bool kSumsRows = Config::kDeltas || Config::kRemainders;

class BackwardTile {
  static constexpr bool kScore = Config::kScoreGradient, kValue = Config::kValueGradient;
  // The weights are worked out while dP is still running, unless the slope needs what they
  // overwrite. The gradients of a mask and of captured tensors lack the slope, so then we copy.
  static constexpr bool kNeedsCapped = Config::kSoftcap || Hook::kDerivativeReadsScore;
  static constexpr bool kSlopeFirst =
      kScore && kNeedsCapped && !Config::kExtraGradients && !Config::kDeltas;

public:
  DEVICE BackwardTile(const Arguments &arguments, int group) : in_(arguments), group_(group) {}

  DEVICE void clear() {
    d_head_.clear();
    d_value_.clear();
  }

  // Those of the streamed rows, in a pass that owns keys. Returns whether the step `has_large_lse`.
  DEVICE bool read_row_terms(const RowPair *streamed) {
    rows_.streamed = streamed;
    return rows_.has_large_lse();
  }
  DEVICE const float *first_lse(const Work &work, int head) const {
    return in_.scratch.lse + work.lse_row(in_.shape, head);
  }

  // The part of a step that needs only S. `lse()` gives the step's `first_lse`.
  template <class Lse>
  DEVICE void weigh(TileScores &tile, bool has_large_lse, Lse lse, ScoreTile &scores,
                    StepTerms &terms) {
    tile.cap(scores);
    if constexpr (!kSlopeFirst) {
      terms.capped = scores;
      recompute_weights(tile, rows_, has_large_lse, lse, scores);
    }
  }

  // The rest, which takes dP in `d_scores`.
  template <class Lse>
  DEVICE void differentiate(TileScores &tile, bool has_large_lse, Lse lse, ScoreTile &scores,
                            ScoreTile &d_scores, StepTerms &terms) {
    const bool adds_extra_gradients =
        Config::kExtraGradients && first_column<Config::kHeadDim>(d_head_) == 0;
    ScoreTile d_changed;
    if constexpr (Config::kRemainders)
      return add_up_rows(scores);
    if constexpr (kScore) {
      centre_gradients(
          tile, rows_, in_.scoring.keep_factor, d_scores, [&](int half, int slot, bool kept) {
            float &score = scores.at(half, slot);
            d_scores.at(half, slot) *= kSlopeFirst ? tile.slope(half, slot, score) : score;
            if (!kSlopeFirst && !kept)
              score = 0.0f;
          });
      if constexpr (kSlopeFirst) {
        recompute_weights(tile, rows_, has_large_lse, lse, scores);
        FOR_EACH_SCORE (half, slot)
          d_scores.at(half, slot) = times_or_zero(scores.at(half, slot), d_scores.at(half, slot));
      }
      if constexpr (Config::kDeltas)
        return add_up_rows(d_scores);
      if (!Hook::kScore && adds_extra_gradients)
        add_mask_gradient(tile, in_.d_mask, in_.scratch, d_scores);
      if constexpr (Hook::kScore && Config::kExtraGradients)
        d_changed = d_scores;
      if constexpr ((Config::kSoftcap || Hook::kHasSlope) && !kSlopeFirst)
        FOR_EACH_SCORE (half, slot)
          d_scores.at(half, slot) = times_or_zero(
              d_scores.at(half, slot), tile.slope(half, slot, terms.capped.at(half, slot)));
      terms.d_scores.round_from(d_scores);
    }
    if constexpr (kValue) {
      terms.weights.round_from(scores);
      if constexpr (kSlopeFirst || !kScore)
        tile.drop(terms.weights);
    }
    if (Hook::kScore && adds_extra_gradients)
      add_captured_gradients(tile, in_.captured, terms.capped, d_changed);
  }

  // The same from `terms.weights`, before dropout. It serves no slope and no extra gradient.
  DEVICE void differentiate_by_weights(const TileScores &tile, ScoreTile &d_scores,
                                       StepTerms &terms) {
    centre_gradients(tile, rows_, in_.scoring.keep_factor, d_scores, [&](int half, int slot, bool) {
      d_scores.at(half, slot) *=
          Config::Element::widen(terms.weights.at(half, slot / 2) >> slot % 2 * 16);
    });
    terms.d_scores.round_from(d_scores);
  }

  // With kSumsRows, after the last step.
  DEVICE void store_row_sums(const Work &work) {
    if constexpr (Config::kDeltas)
      add_deltas(work);
    if constexpr (Config::kRemainders)
      FOR_UNROLLED (half, 2)
        store_remainder(work, in_.shape, in_.scratch, in_.scoring, own_row(work, half),
                        d_head_.at(half, 0));
  }
  template <bool kHeads = kScore, bool kValues = kValue>
  DEVICE void store_gradients(const Work &work) {
    if constexpr (kHeads && !Config::kDeltas)
      store<Config::kHeadDim>(work, d_head_, in_.scale, in_.d_head);
    if constexpr (kValues)
      store<Config::kValueDim>(work, d_value_, in_.scoring.keep_factor, in_.d_value);
  }

  template <int kDim, int kColumns> DEVICE int first_column(const Accumulator<kColumns> &) const {
    return kColumns < kDim ? in_.slice * kColumns : 0;
  }

  DEVICE void load_own_row_terms(const Work &work) {
    const i64 start = work.scratch_row(in_.shape, in_.scratch, work.head);
    FOR_UNROLLED (half, 2) {
      const u32 row = lesser(own_row(work, half), work.band.q_len - 1);
      const RowPair &pair = in_.scratch.pairs[u64(start + row) / 2];
      rows_.own.lse[half] = pair.lse[row % 2];
      rows_.own.delta[half] = Config::kDeltas ? 0.0f : pair.delta[row % 2];
    }
  }

  const Arguments &in_;
  const int group_;
  Accumulator<Config::kHeadSlice> d_head_;
  Accumulator<Config::kValueSlice> d_value_;

private:
  DEVICE int own_row(const Work &work, int half) const {
    return work.first + group_ * kGroupRows + thread_row(half);
  }

  DEVICE void add_up_rows(ScoreTile &terms) {
    FOR_EACH_SCORE (half, slot)
      d_head_.at(half, 0) += terms.at(half, slot);
  }
  DEVICE void add_deltas(const Work &work) {
    const i64 start = work.scratch_row(in_.shape, in_.scratch, work.head);
    FOR_UNROLLED (half, 2) {
      const int row = own_row(work, half);
      const float sum = quad_sum(d_head_.at(half, 0));
      if (row < work.band.q_len && threadIdx.x % 4 == 0)
        in_.scratch.pairs[u64(start + row) / 2].delta[row % 2] += sum;
    }
  }

  template <int kDim, int kColumns>
  DEVICE void store(const Work &work, Accumulator<kColumns> &sums, float factor,
                    const Rows &to) const {
    const int first = first_column<kDim>(sums);
    FOR_UNROLLED (half, 2) {
      const int row = own_row(work, half);
      store_row<Config::Element>(
          sums, half, factor, to.at(work.tensor_batch(), work.head, work.own_start() + row) + first,
          row < work.own_length() ? to.width - first : 0);
    }
  }

  RowTerms rows_;
};

} // namespace attnkit
