// What the forward kernels of all chips do to a tile of 64 query rows, apart from their matmuls.
#pragma once
#include "cuda/head_scales.cuh"
#include "cuda/tile_scores.cuh"
#include "cuda/tile_softmax.cuh"

namespace attnkit {

struct Arguments {
  const Input &q, &k, &v;
  const Shape &shape;
  const Schedule &schedule;
  const Scoring &scoring;
  const HeadScales &scales;
  const Mask &mask;
  const MaskTiles &mask_tiles;
  const Captured &captured;
  const Rows &out;
  float *lse;
  const float *key_norms;

  DEVICE void fill_results_with_nan() const {
    fill_with_nan(out, shape.heads, shape.q_len);
    if (lse)
      fill_rows(i64(shape.heads) * shape.q_len, 1, kNanBits, [&](i64 row) { return lse + row; });
  }
};

DEVICE int kv_head_of(const Work &work, const Shape &shape) { return u32(work.head) / shape.group; }

class ForwardTile {
public:
  using Output = Accumulator<Config::kValueDim + Config::kOnes * 8>;
  using Softmax = TileSoftmax<Config::Element, !Config::kOnes, !Config::kCrowded>;

  // With kScales, `dot_factor` is the product of the scales of q and k.
  DEVICE ForwardTile(const Arguments &arguments, float dot_factor)
      : in_(arguments), dot_factor_(dot_factor) {}

  // Turns dot products into what `make_weights` takes.
  DEVICE void score(TileScores &tile, ScoreTile &scores) const {
    if (Config::kScales && !folds_scales())
      scores.scale_rows({dot_factor_, dot_factor_});
    tile.cap(scores);
    tile.bias_and_hide(scores);
  }

  // `out` is the sums of the steps before, if there are any.
  template <class... Earlier>
  DEVICE void make_weights(const TileScores &tile, Softmax &softmax, ScoreTile &scores,
                           ScoreFragments &weights, Earlier &...out) const {
    if constexpr (kDefersAlibi)
      softmax.weigh(scores, tile.to_log2(), tile.deferred_bias(), weights, out...);
    else
      softmax.weigh(scores, tile.to_log2() * folded_scales(), weights, out...);
    tile.drop(weights);
  }

  DEVICE void store(const Work &work, int head, int group, Softmax &softmax, Output &out) const {
    finish(work, head, group, softmax, out, [&](int half, int row, float factor) {
      u16 *to = in_.out.at(work.tensor_batch(), head, work.q_start + row);
      store_row<Config::Element>(out, half, factor, to, row < work.band.q_len ? in_.out.width : 0);
    });
  }

  // Stores the LSE, and calls `visit(half, row, factor)` with what normalises each row of `out`.
  template <class Visit>
  DEVICE void finish(const Work &work, int head, int group, Softmax &softmax, Output &out,
                     Visit visit) const {
    const bool has_sink = Config::kSinks && work.in_sequence(in_.shape);
    const float sink = has_sink ? in_.scoring.sinks[head] : -infinity();
    const float to_score =
        in_.scoring.scale.to_score<Config::kScaleFirst || kDefersAlibi>() * folded_scales();
    float gain = Config::kDropout ? in_.scoring.keep_factor : 1.0f;
    if constexpr (Config::kScales)
      gain *= in_.scales.v.at(work.batch, kv_head_of(work, in_.shape));
    FOR_UNROLLED (half, 2) {
      const float total = Config::kOnes ? out.at(half, Output::kSlots - 1) : softmax.total(half);
      const RowResult result = Config::kSinks ? softmax.finish(half, to_score, total, sink)
                                              : softmax.finish(half, to_score, total);
      const int row = work.first + group * kGroupRows + thread_row(half);
      visit(half, row, result.factor * gain);
      if (in_.lse && row < work.band.q_len && threadIdx.x % 4 == 0)
        in_.lse[work.lse_row(in_.shape, head) + row] = result.lse();
    }
  }

private:
  // A positive factor on plain dot products joins the scale, which costs no multiplications.
  DEVICE bool folds_scales() const {
    return Config::kScales && !Config::kSoftcap && !Config::kAlibi && !Config::kScaleFirst &&
           in_.scoring.scale.outer * dot_factor_ > 0.0f;
  }
  DEVICE float folded_scales() const { return folds_scales() ? dot_factor_ : 1.0f; }

  const Arguments &in_;
  const float dot_factor_;
};

} // namespace attnkit
