// From a dot product to a score, and which mask entries hide their key.
#pragma once
#include "common/platform.h"

namespace attnkit {

// Kernels keep scores in whatever unit saves a multiplication; `unit` then converts to base 2
// inside the exponential's multiply-add. That needs a positive scale and biases of modest size.
// Otherwise kBase2 converts at once, and `unit` is 1. backends/common/scores.py fills this in.
struct ScoreScale {
  float inner, outer, unit;
  float natural; // one natural-logarithm unit, for biases

  // With a softcap this is tanh(s / cap), which the backward pass needs on its own.
  template <bool kSoftcap> DEVICE float squash(float dot) const {
    return kSoftcap ? fast_tanh(dot * inner) : dot;
  }
  template <bool kBase2> DEVICE float stretch(float squashed) const {
    return kBase2 ? squashed * outer : squashed;
  }
};

// `lowest` is the lowest finite value of the mask's dtype. A NaN hides nothing, and so shows.
template <class T> DEVICE bool mask_hides(T entry, T lowest) {
  return entry <= lowest || entry < T(-1e8);
}

} // namespace attnkit
