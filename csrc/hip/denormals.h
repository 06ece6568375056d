// gfx90a's 16-bit MFMA flushes denormal inputs and results to zero. After its last tile, a forward
// kernel there asks whether that can have cost accuracy. If so, the workgroup does its rows again
// with the float32 MFMA, which is exact and several times slower.
#pragma once
#include "hip/online_softmax.h"

namespace attnkit {

// Whether flushing can have moved the wave's scores, which are `scale` times its dot products.
template <class Softmax, int kBlocks, int kSteps>
DEVICE bool may_flush_scores(const Registers<Fragment, kBlocks, kSteps> &q, const Softmax &softmax,
                             float scale) {
  // Denormal queries matter if the keys are huge. A row is spread over four lanes, so a channel
  // that is denormal in every row shows in a quarter of the lanes.
  using Pair = Vector<u16, 2>;
  // The smallest magnitude, as its bits times 2 (which drops the sign) less 1 (which makes zero the
  // largest).
  Pair least = 0xffff;
  UNROLL for (int i = 0; i < 4 * kSteps; i++) {
    least =
        __builtin_elementwise_min(least, bits_as<Pair>(u32(q[0][i / 4][i % 4])) * u16(2) - u16(1));
  }
  constexpr u16 kSmallestNormal = 2 * 0x0400 - 1, kZero = 0xffff;
  const u16 smallest = lesser(least[0], least[1]);
  const int with_denormals = __builtin_popcountll(ballot(smallest < kSmallestNormal));
  bool redo = 8 * with_denormals > __builtin_popcountll(ballot(smallest != kZero));

  // Flushing denormal keys changes a score by up to 2^-14 * scale * |q|. An error of 2^-10 of the
  // row's maximum (or of 1, if that is larger) is accepted, since rounding the score to float16
  // would cost as much. A lane holds a quarter of its row, hence the factor of 4.
  UNROLL for (int block = 0; block < kBlocks; block++) {
    float squares = 0;
    UNROLL for (int i = 0; i < 4 * kSteps; i++) {
      const auto pair = bits_as<Vector<f16, 2>>(u32(q[block][i / 4][i % 4]));
      squares = __builtin_amdgcn_fdot2(pair, pair, squares, false);
    }
    const float longest = 16 * fast_max(fast_abs(softmax.finish(block).max), 1);
    redo |= 4 * squares * scale * scale > longest * longest;
  }
  return ballot(redo);
}

// Whether the wave's outputs are so small that flushed values or sums can be missing from them.
template <class T, int kBlocks, int kValueDim>
DEVICE bool may_flush_output(const OnlineSoftmax<T, kBlocks, kValueDim> &softmax, Units units) {
  // The largest output among the first few channels, which are enough for an estimate.
  float largest = 0;
  bool sees_keys = false;
  UNROLL for (int block = 0; block < kBlocks; block++) {
    float sum = 0;
    UNROLL for (int i = 0; i < lesser(kValueDim / 4, 8); i++) {
      sum = fast_max(sum, fast_abs(softmax.output[block][i / 4][i % 4]));
    }
    largest = fast_max(largest, sum * softmax.finish(block).factor);
    sees_keys |= softmax.finish(block).sum > 0;
  }
  // A flushed float16 is below 2^-14, which is within the rounding of an output of 2^-5.
  if (ballot(largest >= (kSame<T, f16> ? 0x1p-5f : 0x1p-80f)) || !ballot(sees_keys))
    return false;
  if constexpr (kSame<T, bf16>)
    return true;
  // Over many keys the errors from flushing average out, so smaller outputs are safe. `share` is
  // the largest weight of any key. The three limits allow for the error of that one key, for many
  // errors with random signs, and for many with the same sign.
  float share = 0;
  UNROLL for (int block = 0; block < kBlocks; block++) {
    share = fast_max(share, softmax.largest_weight(block, units));
  }
  share = wave_max(share);
  return !ballot(largest >=
                 fast_max(fast_max(0x1p-5f * share, 0x1p-7f * fast_sqrt(share)), 0x1p-10f));
}

// Call this after `softmax.close()`.
template <class T, int kBlocks, int kValueDim, int kSteps>
DEVICE bool needs_float32(const Registers<Fragment, kBlocks, kSteps> &q,
                          const OnlineSoftmax<T, kBlocks, kValueDim> &softmax, Units units,
                          float scale) {
  if constexpr (kFlushes<T>)
    return may_flush_scores(q, softmax, scale) || may_flush_output(softmax, units);
  else if constexpr (kFlushesDenormals)
    return may_flush_output(softmax, units);
  return false;
}

} // namespace attnkit
