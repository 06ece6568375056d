// A tile often holds unscaled dot products, since the scale can be folded into the exponent's
// multiply-add. These are the positive factors between a tile's entries and the real scores.
#pragma once
#include "common/scores.h"

namespace attnkit {

struct Units {
  float to_score, to_log2, from_score;

  template <bool kScaleFirst> DEVICE static Units of(const ScoreScale &scale) {
    return {scale.to_score<kScaleFirst>(), scale.to_log2<kScaleFirst>(),
            scale.from_score<kScaleFirst>()};
  }

  // Rounded as every kernel of every backend rounds it.
  DEVICE float score(float entry) const { return rounded_product(entry, to_score); }
};

} // namespace attnkit
