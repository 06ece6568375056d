// One row of an online softmax, in base 2. How lanes share a row is the caller's business.
#pragma once
#include "common/platform.h"

namespace attnkit {

struct RowResult {
  float factor; // turns the accumulated values into the output
  float lse;    // natural logarithm
};

struct SoftmaxRow {
  float max = -infinity(); // of the scores so far, times log2(e)
  float sum = 0.0f;        // of exp2(score - base())

  // What to subtract from scores. A row that has seen no key must not compute inf - inf.
  DEVICE float base() const { return max == -infinity() ? 0.0f : max; }

  // Takes in a tile's maximum. Returns the factor for what was accumulated before it.
  DEVICE float raise(float tile_max) {
    const float before = max;
    max = fast_max(max, tile_max);
    const float factor = fast_exp2(before - base());
    sum *= factor;
    return factor;
  }

  // `sum` must by now cover the whole row. `sink` is a natural logarithm, -inf for none.
  DEVICE RowResult finish(float sink = -infinity()) {
    const float factor = raise(sink * kLog2E);
    sum += fast_exp2(sink * kLog2E - base());
    // Not `sum > 0`: a NaN must reach the output.
    if (sum == 0.0f)
      return {0.0f, -infinity()};
    return {factor * fast_reciprocal(sum), (base() + fast_log2(sum)) * kLn2};
  }
};

} // namespace attnkit
