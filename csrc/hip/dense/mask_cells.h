// A mask tensor, and the summary of it that lets kernels skip tiles.
#pragma once
#include "common/scores.h"
#include "hip/mfma.h"

namespace attnkit {

// Four axes with strides in elements, 0 where they broadcast.
template <class T> struct Strided {
  T *data;
  i64 batch, head, row, key;

  DEVICE T *slice(int b, int h) const { return data + b * batch + h * head; }
};

// The summary has a byte of these flags for every kCell x kCell entries.
constexpr int kCell = 64;
constexpr u32 kCellShows = 1;  // a key is visible
constexpr u32 kCellAlters = 2; // a key is hidden or has a bias

template <class Entry> DEVICE bool entry_hides(Entry entry) {
  if constexpr (kSame<Entry, u8>)
    return !entry;
  else if constexpr (kSame<Entry, double>)
    return mask_hides(entry, -__DBL_MAX__);
  else
    return mask_hides(float(entry), kSame<Entry, f16> ? -65504.0f : -__FLT_MAX__);
}

} // namespace attnkit
