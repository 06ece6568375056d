// A mask tensor, and the summary of a mask tensor or function that lets kernels skip tiles.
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

// The summary has a byte of these flags for each square cell of pairs. A tensor's cells have the
// side kCell. A function's may be a larger power of two, which keeps the summary of a huge call
// small.
constexpr int kCellLog2 = 6, kCell = 1 << kCellLog2;
constexpr u32 kCellShows = 1;  // a key is visible
constexpr u32 kCellAlters = 2; // a key is hidden or has a bias

// A sequence's first cell. Packed sequences share one table and lie along its diagonal. Each is
// shifted by one more cell (the table's sequence stride is 1), so that a sequence never shares a
// cell with the one before it. Sequences that are not packed start at token 0.
template <class T>
DEVICE T *first_cell(const Strided<T> &cells, int sequence, int head, u32 q_start, u32 k_start,
                     int cell_log2) {
  return cells.slice(sequence, head) + (q_start >> cell_log2) * cells.row + (k_start >> cell_log2);
}

template <class Entry> DEVICE bool entry_hides(Entry entry) {
  if constexpr (kSame<Entry, u8>)
    return !entry;
  else if constexpr (kSame<Entry, double>)
    return mask_hides(entry, -__DBL_MAX__);
  else
    return mask_hides(float(entry), kSame<Entry, f16> ? -65504.0f : -__FLT_MAX__);
}

} // namespace attnkit
