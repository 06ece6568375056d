// Which of a thread's pairs in a tile are visible, as a word with a bit for each slot.
#pragma once
#include "common/functions.h"
#include "cuda/tiles.cuh"
#include "cuda/work.cuh"

namespace attnkit {

constexpr int kSlots = Config::kStreamedRows / 4;

template <bool kWide> struct SlotBitsOf {
  using Type = u32;
};
template <> struct SlotBitsOf<true> {
  using Type = u64;
};
using SlotBits = SlotBitsOf<(kSlots > 32)>::Type;

// The thread's slots whose column in the tile is less than `column`.
DEVICE SlotBits slots_before(int column) {
  const u32 ahead = clamp(column - thread_column(), 0, Config::kStreamedRows);
  const u32 count = ahead / 8 * 2 + lesser(ahead % 8, 2u);
  return count >= 8 * sizeof(SlotBits) ? ~SlotBits(0) : (SlotBits(1) << count) - 1;
}

// Those that the lengths, causality and the window leave to row `own`, in the tile from `first` on.
DEVICE SlotBits band_slots(const Work &work, int own, int first) {
  const Band &band = work.band;
  const int begin = Config::kOwnsKeys ? band.row_begin(own) : band.key_begin(own);
  const int end = Config::kOwnsKeys ? band.row_end(own) : band.key_end(own);
  const SlotBits slots = slots_before(end - first) & ~slots_before(begin - first);
  return own < work.own_length() ? slots : 0;
}

DEVICE Pair pair_at(const Work &work, int head, int own, int streamed) {
  const int row = Config::kOwnsKeys ? streamed : own;
  return {work.batch, head, row, row + work.band.offset, Config::kOwnsKeys ? own : streamed};
}

// One of a thread's pairs, from its first.
DEVICE Pair pair_from(const Pair &first, int half, int slot) {
  const int down = Config::kOwnsKeys ? slot_column(slot) : 8 * half;
  const int across = Config::kOwnsKeys ? 8 * half : slot_column(slot);
  return {first.batch, first.head, first.row + down, first.position + down, first.key + across};
}

// Those that the mask function keeps. `outside` gets those at which an index left its tensor.
template <int kUnrolled>
DEVICE SlotBits mask_function_slots(const Captured &captured, const Work &work, int head, int own,
                                    int first, SlotBits &outside) {
  SlotBits kept = outside = 0;
#pragma unroll(kUnrolled)
  for (int slot = 0; slot < kSlots; ++slot) {
    const Pair pair = pair_at(work, head, own, first + thread_column() + slot_column(slot));
    bool inside;
    kept |= SlotBits(Hook::visible(captured, pair, inside)) << slot;
    outside |= SlotBits(!inside) << slot;
  }
  return kept;
}

// `slots` must have a bit set. Only a forward pass has a word to report in.
DEVICE void report_slot(const Captured &captured, Entry entry, int row, int first, u32 slots) {
  report_fault(captured.faults, entry, row,
               first + thread_column() + slot_column(__ffs(slots) - 1));
}

} // namespace attnkit
