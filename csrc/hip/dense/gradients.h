// What the backward kernels share: their arguments, and the step from scores to their gradients.
#pragma once
#include "hip/dense/scoring.h"

namespace attnkit {

struct Backward : Attention {
  Tensor<const Input> d_out;
  Tensor<const float> shift, delta; // from row_terms.hip
  float dot_scale;                  // the call's `scale`
  const float *undo;                // with kFlushes, see backends/hip/dense/denormals.py

  // Every gradient is to be multiplied by this.
  DEVICE float factor() const { return kFlushes<Input> ? *undo : 1.0f; }
};

// Takes `s` as q . k and `d` as d_out . v. Leaves in `s` the weights that dropout keeps, and in `d`
// the gradient of q . k over `dot_scale`. `shift` and `delta` map (block, part) to a Quad.
// `on_scores` sees the gradient of the scores, which is also that of a bias.
template <Side kHeldSide, class Shift, class Delta, class OnScores>
DEVICE void differentiate(const Backward &p, const Scoring<kHeldSide> &scoring, Step step,
                          Scores &s, Scores &d, Shift shift, Delta delta, OnScores on_scores) {
  scoring.squash(s);
  const Scores squashed = s;
  scoring.bias_and_hide(s, step);
  for_each_quad([&](int block, int part) {
    s[block][part] = fast_exp2(s[block][part] * scoring.unit() + shift(block, part));
  });
  const Scores weights = s;
  scoring.drop(step, s);
  for_each_quad([&](int block, int part) {
    Quad &x = d[block][part];
    if constexpr (kDropout)
      x = s[block][part] * p.keep_factor * x - weights[block][part] * delta(block, part);
    else
      x = weights[block][part] * (x - delta(block, part));
  });
  on_scores(d);
  if constexpr (kSoftcap) {
    for_each_quad([&](int block, int part) {
      d[block][part] *= 1.0f - squashed[block][part] * squashed[block][part];
    });
  }
}

} // namespace attnkit
