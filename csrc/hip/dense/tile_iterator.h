// Iterates over the streamed tiles that a workgroup must visit: those that causality and the window
// allow, except those that a mask hides wholly.
#pragma once
#include "hip/dense/work.h"

namespace attnkit {

struct Step {
  int first;   // of the streamed lines; past their end after the last tile
  bool edge;   // position hides some pairs
  bool masked; // the mask has to be applied

  // The same step, but what is computed from `first` stays at this point of the schedule.
  DEVICE Step here() const {
    Step step = *this;
    step.first = __builtin_amdgcn_readfirstlane(first);
    asm volatile("" : "+s"(step.first));
    return step;
  }
};

template <class T, int kChannels> DEVICE auto tile_at(const Rows<T, kChannels> &rows, Step step) {
  return rows.window(step.first, kStreamed);
}

template <Side kHeldSide> class TileIterator {
  static constexpr bool kHoldsKeys = kHeldSide == Side::kKeys;
  static constexpr int kEnd = 1 << 30;

public:
  // It takes one of `splits` equal shares of the band.
  DEVICE TileIterator(const Attention &p, const Work<kHeldSide> &work, int q_head, u32 split = 0,
                      u32 splits = 1) {
    range_ = kHoldsKeys ? work.band.template row_tiles<kStreamed>(work.first, kHeld)
                        : work.band.template key_tiles<kStreamed>(work.first, kHeld);
    // Held keys past the sequence's end must be hidden, or they would add to the queries' gradient.
    if (kHoldsKeys && work.first + kHeld > work.held_length())
      range_.full_end = 0;
    if (splits > 1) {
      const int share = (range_.count() + splits - 1) / splits;
      range_.begin += split * share;
      range_.end = lesser(range_.end, range_.begin + share);
    }
    tile_ = range_.begin;
    if constexpr (kHasCells) {
      held_stride_ = kHoldsKeys ? p.cells.key : p.cells.row;
      streamed_stride_ = kHoldsKeys ? p.cells.row : p.cells.key;
      cell_log2_ = kMask ? kCellLog2 : p.cell_log2;
      cells_ = kMask ? p.cells.slice(work.sequence, q_head)
                     : first_cell(p.cells, work.sequence, q_head, work.queries.start,
                                  work.keys.start, cell_log2_);
      cells_ += i64(kMask ? work.first / kCell : work.first >> cell_log2_) * held_stride_;
      last_cell_ = u32(lesser(work.held_length() - work.first, kHeld) - 1) >> cell_log2_;
      flagged_ = tile_ - kWaveSize;
    }
  }

  DEVICE static bool is_valid(Step step) { return step.first != kEnd; }

  // The same step, with `edge` worked out at this point of the schedule.
  DEVICE Step with_edge_here(Step step) const {
    return {step.first, !range_.is_full(u32(step.here().first) / kStreamed), step.masked};
  }

  DEVICE Step next() {
    if constexpr (kHasCells)
      skip_empty();
    const int tile = tile_++;
    const bool masked = kHasCells && alters_ >> ((tile - flagged_) % u32(kWaveSize)) & 1;
    return {tile < range_.end ? tile * kStreamed : kEnd, !range_.is_full(tile), masked};
  }

private:
  DEVICE void skip_empty() {
    while (tile_ < range_.end) {
      if (tile_ >= flagged_ + kWaveSize)
        read_flags();
      if (const u64 rest = shows_ >> (tile_ - flagged_)) {
        tile_ += __builtin_ctzll(rest);
        return;
      }
      tile_ = flagged_ + kWaveSize;
    }
  }

  // Each lane looks at one of the next 64 tiles.
  DEVICE void read_flags() {
    flagged_ = tile_;
    const u32 tile = lesser<int>(tile_ + pinned(lane_index()), range_.end - 1);
    const u8 *cell = cells_ + u64(tile * kStreamed >> cell_log2_) * streamed_stride_;
    u32 flags = 0;
    UNROLL for (u32 i = 0; i < kHeld / kCell; i++) {
      flags |= cell[lesser(i, last_cell_) * held_stride_];
    }
    shows_ = ballot(flags & kCellShows);
    alters_ = ballot(flags & kCellAlters);
  }

  TileRange range_;
  int tile_;
  const u8 *cells_;
  u32 held_stride_, streamed_stride_, last_cell_, cell_log2_;
  int flagged_ = 0; // the tile of bit 0 in these two
  u64 shows_ = 0, alters_ = 0;
};

} // namespace attnkit
