// Whether a weight is dropped: the same function as backends/common/dropout.py.
// Rows and keys are hashed apart, so a weight costs two multiplications in any register layout.
#pragma once
#include "common/platform.h"

namespace attnkit {

class Dropout {
public:
  Dropout() = default;
  DEVICE Dropout(u64 seed, u32 batch, u32 head, u32 threshold) : threshold_(threshold) {
    const u32 low = u32(seed), high = u32(seed >> 32);
    rows_ = mix(mix(mix(mix(low + kRowStep) ^ high) + batch) + head);
    keys_ = mix(rows_ ^ high ^ kKeyStep);
  }

  DEVICE u32 row_hash(u32 row) const { return mix(rows_ + row * kRowStep); }
  DEVICE u32 key_hash(u32 key) const { return mix(keys_ + key * kKeyStep); }

  DEVICE bool keeps(u32 row_hash, u32 key_hash) const {
    const u32 x = (row_hash ^ key_hash) * kFirst;
    return (x ^ (x >> 15)) * kSecond >= threshold_;
  }

private:
  static constexpr u32 kFirst = 0x7feb352du, kSecond = 0x846ca68bu;
  static constexpr u32 kRowStep = 0x9e3779b9u, kKeyStep = 0x85ebca6bu;

  DEVICE static u32 mix(u32 x) {
    x = (x ^ (x >> 16)) * kFirst;
    x = (x ^ (x >> 15)) * kSecond;
    return x ^ (x >> 16);
  }

  u32 rows_, keys_, threshold_;
};

} // namespace attnkit
