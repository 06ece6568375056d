// One row of an online softmax. How lanes share a row is the caller's business.
#pragma once
#include "common/platform.h"

namespace attnkit {

// Kernels get a weight from one multiply-add, exp2(score * unit - max * log2(e)), and the rounding
// of that last product stays in the exponent. Up to this size of maximum it is below 2^-14. Beyond
// it, kernels subtract first, and the backward pass rounds each score as the LSE was rounded.
constexpr float kLargeScore = 700.0f;

DEVICE bool is_large(float score) { return fast_abs(score) > kLargeScore; }
DEVICE float exp_difference(float score, float max) { return fast_exp2((score - max) * kLog2E); }

// A large LSE has rounded the logarithm of the row's sum away: at -1e9 each of n equal scores would
// get a weight of 1, not 1 / n. From the `total` of such weights, this gives what is left to
// subtract from their logarithms, in base 2.
DEVICE float lse_remainder(float total, float lse, float sink) {
  total += sink == -infinity() ? 0.0f : exp_difference(lesser(sink, lse), lse);
  return total > 0.0f ? fast_log2(total) : 0.0f;
}

struct RowResult {
  float factor; // turns the accumulated values into the output
  // Parts of a row are merged by these two. A large LSE is too coarse to hold the sum.
  float max, sum;

  DEVICE float lse() const { return fast_fma(fast_log2(sum), kLn2, max); }
};

struct SoftmaxRow {
  float max = -infinity(); // of the scores so far
  float sum = 0.0f;        // of exp(score - base())

  // What to subtract from scores. A row that has seen no key must not compute inf - inf.
  DEVICE float base() const { return max == -infinity() ? 0.0f : max; }

  // Takes in a tile's maximum. Returns the factor for what was accumulated before it.
  DEVICE float raise(float tile_max) {
    const float before = max;
    max = fast_max(max, tile_max);
    const float factor = exp_difference(before, base());
    sum *= factor;
    return factor;
  }

  // `sum` must by now cover the whole row.
  DEVICE RowResult finish() const {
    // Not `sum > 0`: a NaN must reach the output.
    return {sum == 0.0f ? 0.0f : fast_reciprocal(sum), max, sum};
  }
  // A sink of -inf is none.
  DEVICE RowResult finish(float sink) {
    const float factor = raise(sink);
    sum += exp_difference(sink, base());
    return {factor * finish().factor, max, sum};
  }
};

} // namespace attnkit
