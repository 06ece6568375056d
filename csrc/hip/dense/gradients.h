// What the backward kernels share: their arguments, and the step from scores to their gradients.
#pragma once
#include "common/softmax.h"
#include "hip/dense/magnitudes.h"
#include "hip/dense/scoring.h"

namespace attnkit {

struct Backward : Attention {
  Tensor<const Input> d_out;
  Tensor<const float> shift, large_lse, delta; // from backward_preprocess.hip
  const DenormalGuard *denormal_guard;         // with kFlushesDenormals

  // Every gradient is to be multiplied by this.
  DEVICE float factor() const {
    return kFlushes<Input> ? denormal_guard->inverse_loss_scale : 1.0f;
  }

  // Calls `body(exact)` with a constant: whether the products have to be in float32.
  template <class Body> DEVICE void with_precision(Body body) const {
    if constexpr (kFlushesDenormals) {
      if (unlikely(denormal_guard->exact)) {
        [[clang::always_inline]] body(Constant<true>{});
        return;
      }
    }
    [[clang::always_inline]] body(Constant<false>{});
  }
};

// In rows with a large LSE, rounds each score as the forward pass did and subtracts the LSE from
// it. Another backend's forward pass may have rounded differently, so the difference is capped at
// 0.
template <class RowStats>
DEVICE void subtract_large_lse(Scores &s, Units units, const RowStats &stats) {
  for_each_quad([&](int block, int part) {
    const Quad lse = stats.large_lse(block, part);
    UNROLL for (int i = 0; i < 4; i++) {
      const float x = s[block][part][i], difference = lesser(units.score(x) - lse[i], 0.0f);
      s[block][part][i] = lse[i] != 0.0f ? difference * units.from_score : x;
    }
  });
}

// Turns one step's q . k and d_out . v into the weights and the gradients of the scores. It works
// on one part at a time, so that it can be interleaved with MFMAs. `RowStats` holds the row
// statistics from backward_preprocess.hip: `shift`, `delta` and `large_lse` map (block, part) to a
// Quad, and `has_large_lse` answers for the whole wave.
template <Side kHeldSide, class RowStats> class Derivative {
public:
  DEVICE Derivative(const Backward &p, const Scoring<kHeldSide> &scoring, const RowStats &stats,
                    Step step, const Scores &dots)
      : p_(p), scoring_(scoring), stats_(stats), step_(step), capped_(dots) {
    scoring.cap(capped_);
    weights_ = capped_;
    scoring.bias_and_hide(weights_, step);
    if (unlikely(stats.has_large_lse()))
      subtract_large_lse(weights_, scoring.units(), stats);
  }

  // The weights that dropout keeps. Call it once for each part.
  DEVICE Quad exponentiate(int block, int part) {
    Quad &x = weights_[block][part];
    x = fast_exp2(x * scoring_.units().to_log2 + stats_.shift(block, part));
    return kept_[block][part] = scoring_.drop(step_, block, part, x);
  }

  // The weights before dropout. Call it after `exponentiate`.
  DEVICE Quad weights(int block, int part) const { return weights_[block][part]; }

  // The gradient of the scores, from d_out . v. It is also the gradient of a bias.
  DEVICE Quad of_scores(int block, int part, Quad d_weights) const {
    const Quad weights = weights_[block][part], delta = stats_.delta(block, part);
    if constexpr (kDropout)
      return kept_[block][part] * p_.keep_factor * d_weights - weights * delta;
    return weights * (d_weights - delta);
  }

  // The gradient of q . k divided by `dot_scale`, from the gradient of the scores.
  DEVICE Quad of_dots(int block, int part, Quad d_scores) const {
    const Quad capped = capped_[block][part];
    if constexpr (Hook::kHasSlope) {
      UNROLL for (int entry = 0; entry < 4; entry++) {
        const float slope = Hook::slope(scoring_.captured(), pair(block, part, entry),
                                        scoring_.scaled(capped[entry]));
        d_scores[entry] = unless_hidden(block, part, entry, d_scores[entry] * slope);
      }
    }
    return kSoftcap ? d_scores * (1.0f - capped * capped) : d_scores;
  }

  // The gradients of the captured tensors, from that of the scores. It calls `add(n, block,
  // address, amount)` for each pair and each of the score function's `kGradients`.
  template <class Add> DEVICE void of_captured(const Scores &d_scores, Add add) const {
    for_each_score([&](int block, int part, int entry) {
      const float score = scoring_.scaled(capped_[block][part][entry]);
      Hook::gradients(scoring_.captured(), pair(block, part, entry), score,
                      [&](int n, float *address, float factor) {
                        const float amount = d_scores[block][part][entry] * factor;
                        add(n, block, address, unless_hidden(block, part, entry, amount));
                      });
    });
  }

private:
  DEVICE Pair pair(int block, int part, int entry) const {
    return scoring_.pairs(step_)(block, part, entry);
  }

  // A derivative of the score function may be NaN where the pair has no weight.
  DEVICE float unless_hidden(int block, int part, int entry, float x) const {
    return weights_[block][part][entry] == 0.0f ? 0.0f : x;
  }

  const Backward &p_;
  const Scoring<kHeldSide> &scoring_;
  const RowStats &stats_;
  Step step_;
  Scores capped_, weights_, kept_;
};

} // namespace attnkit
