// The arguments that all dense kernels share, and which lines a workgroup holds.
#pragma once
#include "common/band.h"
#include "common/schedule.h"
#include "common/segments.h"
#include "hip/dense/mask_cells.h"
#include "hip/dense/variant.h"
#include "hip/offsets.h"
#include "hip/tensor.h"

namespace attnkit {

struct Attention {
  Tensor<const Input> q, k, v;
  u32 heads, kv_heads, group;
  Band band;         // if packed, its lengths count all tokens
  bool bottom_right; // then each sequence has its own offset
  Offsets offsets;
  TileOrder order;

  ScoreScale scale;
  float dot_scale; // the call's `scale`
  Table slopes;
  Strided<const MaskEntry> mask;
  Strided<const u8> cells;
  const float *mask_scale;
  bool mask_has_quads;     // four adjacent keys can be one aligned load
  int cell_log2;           // of a mask function's cells
  const i64 *seed_address; // the seed is here, or else in `seed`
  i64 seed;                // 0 beside an address
  u32 drop_below;
  float keep_factor; // 1 / (1 - dropout_p)
};

template <Side kHeldSide> struct Work {
  static constexpr bool kHoldsKeys = kHeldSide == Side::kKeys;

  int sequence;
  int head;  // of the held side
  int first; // of the held lines
  Span queries, keys;
  Band band;
  bool in_sequence; // false for packed tokens outside every sequence, which see nothing
  bool faulty;      // the offsets are bad, so no token is in a sequence and every result is NaN

  DEVICE int held_length() const { return kHoldsKeys ? keys.length : queries.length; }
  DEVICE int streamed_length() const { return kHoldsKeys ? queries.length : keys.length; }

  // `x`, or NaN if the offsets are bad. Every result is passed through this or multiplied by it.
  DEVICE float unless_faulty(float x) const { return faulty ? not_a_number() : x; }

  DEVICE Work(const Attention &p, u32 any_head, int rank, bool bad_offsets)
      : band(p.band), in_sequence(true), faulty(bad_offsets) {
    const u32 heads = kHoldsKeys ? p.kv_heads : p.heads;
    // Under a causal mask the last queries and the first keys have the most to do.
    int tile = kHoldsKeys ? rank : p.order.tiles - 1 - rank;
    if constexpr (kVarlen) {
      // With -1 sequences there is one segment, of all tokens.
      const int sequences = faulty ? -1 : p.offsets.sequences;
      const Segments q{p.offsets.q, sequences, band.q_len};
      const Segments k{p.offsets.k, sequences, band.kv_len};
      const Segments &held = kHoldsKeys ? k : q;
      const int segment = held.segment_of_slot(tile, kHeld);
      tile -= held.first_slot(segment, kHeld);
      in_sequence = held.is_sequence(segment);
      sequence = clamp(segment - 1, 0, p.offsets.sequences - 1);
      head = any_head;
      queries = {0, q.start(segment), in_sequence || !kHoldsKeys ? q.length(segment) : 0};
      keys = {0, k.start(segment), in_sequence || kHoldsKeys ? k.length(segment) : 0};
      band.q_len = queries.length;
      band.kv_len = keys.length;
      if (p.bottom_right)
        band.offset = keys.length - queries.length;
    } else {
      sequence = any_head / heads;
      head = any_head % heads;
      queries = {sequence, 0, band.q_len};
      keys = {sequence, 0, band.kv_len};
    }
    first = tile * kHeld;
  }
};

// Calls `body` with this workgroup's work: one tile, or on the paired schedule up to two.
template <Side kHeldSide, class Body> DEVICE void for_each_work(const Attention &p, Body body) {
  // The hardware sends consecutive workgroups to different chiplets. So on the paired schedule too
  // the head varies fastest, which keeps one head's tiles on one chiplet.
  TileOrder order = p.order;
  order.tiles = kPaired ? ceil_div(order.tiles, 2) : order.tiles;
  if (workgroup_index() >= u32(order.count()))
    return;
  const bool bad_offsets = kVarlen && p.offsets.are_bad();
  const RankedTile tile = order.longest_first(workgroup_index());
  _Pragma("nounroll") for (int turn = 0; turn <= kPaired; turn++) {
    const int rank = kPaired ? p.order.paired(tile.rank, turn).rank : tile.rank;
    const Work<kHeldSide> work(p, tile.head, greater(rank, 0), bad_offsets);
    if (rank >= 0 && work.first < work.held_length()) [[clang::always_inline]]
      body(work);
  }
}

} // namespace attnkit
