// What the backward pass on gfx90a knows of its inputs' sizes, and what it does about them.
//
// That chip's MFMA flushes denormals (see hip/denormals.h). The pass is linear in the output's
// gradient, so in float16 it runs on the largest multiple of that at which nothing can overflow.
// Inputs that are too small even so are multiplied in float32.
#pragma once
#include "hip/mfma.h"

namespace attnkit {

// The sizes of the finite entries in some rows of a tensor. measure.hip fills it in.
struct Magnitudes {
  float max_norm;           // the largest 2-norm of a row; for bfloat16, the largest entry
  float denormals, nonzero; // counts of entries
  float largest_d_lse;      // beside d_out only
};

enum Measured { kQ, kK, kV, kDOut, kMeasured };

// backward_preprocess.hip leaves this for the backward kernels.
struct DenormalGuard {
  float inverse_loss_scale; // what every gradient is to be multiplied by
  int exact;                // whether to multiply in float32
};

// Each tensor is measured in kWaveSize shares.
struct Measurements {
  const Magnitudes *shares;
  float keep_factor, dot_scale;
  // A score function multiplies the scores' gradient by a slope of unknown size. Then no multiple
  // of d_out is safe in float16.
  bool has_slope;

  // The power of two to multiply a float16 d_out by. A score's gradient is a weight times the
  // difference of two products of a row of d_out with values.
  DEVICE float loss_scale() const {
    const float values = fast_max(2 * keep_factor * max_norm(kV), 1);
    const float bound = max_norm(kDOut) * values + wave_max(share(kDOut).largest_d_lse);
    const float most = has_slope ? 1.0f : clamp(0x1p15f * fast_reciprocal(bound), 1.0f, 0x1p40f);
    return bits_as<float>(bits_as<u32>(most) & 0x7f800000);
  }

  template <class T> DEVICE bool need_float32() const {
    if constexpr (kSame<T, bf16>) {
      // The smallest products are those of d_out, v and one of q and k.
      const auto size = [&](Measured x) { return max_norm(x) ? lesser(max_norm(x), 1.0f) : 1.0f; };
      return size(kDOut) * size(kV) * lesser(size(kQ), size(kK)) < 0x1p-80f;
    }
    // The largest share of denormals that is accepted in q or k: fewer if the other one is large.
    // Normally distributed entries have a share of 2^-8 at a standard deviation of 0.012, and of
    // 2^-11 at 0.1.
    const auto most = [&](Measured partner) {
      return fast_abs(dot_scale) * max_norm(partner) > 16 ? 0x1p-11f : 0x1p-8f;
    };
    // Huge values leave no room to scale up d_out.
    return has_slope || has_denormals(kQ, most(kK)) || has_denormals(kK, most(kQ)) ||
           has_denormals(kV, 0x1p-8f) || max_norm(kV) > 0x1p11f;
  }

private:
  DEVICE const Magnitudes &share(Measured x) const { return shares[x * kWaveSize + lane_index()]; }
  DEVICE float max_norm(Measured x) const { return wave_max(share(x).max_norm); }
  DEVICE bool has_denormals(Measured x, float most) const {
    return wave_sum(share(x).denormals - most * share(x).nonzero) > 0;
  }
};

} // namespace attnkit
