// Merges a row's partial results by their LSE.
#pragma once
#include "common/softmax.h"

namespace attnkit {

// The sum so far is to be multiplied by `before`, and the new part by `added`.
struct Blend {
  float before, added;

  DEVICE float of(float sum, float part) const { return sum * before + part * added; }
};

// Takes in a part whose weight is `sum` * 2^`max`.
DEVICE Blend blend(SoftmaxRow &row, float max, float sum) {
  const float before = row.raise(max), added = fast_exp2(max - row.base());
  row.sum += sum * added;
  return {before, added};
}

// Takes in a normalised part. The product is rounded, so that the largest weight is exactly 1.
DEVICE Blend blend(SoftmaxRow &row, float lse) { return blend(row, __fmul_rn(lse, kLog2E), 1.0f); }

} // namespace attnkit
