// A block's job: a tile of queries (of keys, in the dK and dV passes), and the sequence it is in.
#pragma once
#include "common/band.h"
#include "common/segments.h"
#include "cuda/arguments.cuh"
#include "cuda/bad_offsets.cuh"

namespace attnkit {

struct Work {
  int steps;            // negative when the block is done
  int batch, head;      // `batch` is the sequence when packed
  int first;            // own row, within the sequence
  int q_start, k_start; // of the sequence on the packed axes
  int segment;
  Band band;

  DEVICE int tensor_batch() const { return Config::kPacked ? 0 : batch; }
  DEVICE int own_start() const { return Config::kOwnsKeys ? k_start : q_start; }
  DEVICE int own_length() const { return Config::kOwnsKeys ? band.kv_len : band.q_len; }

  // A block that owns keys serves several query heads: a whole group, or a share of one.
  struct Heads {
    int first, end;
  };
  DEVICE Heads query_heads(const Shape &shape, const Schedule &schedule) const {
    if constexpr (!Config::kOwnsKeys)
      return {head, head + 1};
    // The first few shares have one head more than the others.
    const int kv_head = u32(head) / schedule.shares, share = head - kv_head * schedule.shares;
    const int longer = shape.group - schedule.shares * schedule.share_heads;
    const int first = kv_head * shape.group + share * schedule.share_heads + lesser(share, longer);
    return {first, first + schedule.share_heads + (share < longer)};
  }

  // Whether a mask function's scan keeps the bits of all its tiles: see `MaskTiles`.
  DEVICE bool owns_first_keys() const { return Config::kOwnsKeys && !Config::kPacked && !first; }

  // Those that hold a pair in the band.
  template <int kOwn, int kStreamed> DEVICE TileRange streamed_tiles() const {
    return Config::kOwnsKeys ? band.row_tiles<kStreamed>(first, kOwn)
                             : band.key_tiles<kStreamed>(first, kOwn);
  }

  DEVICE bool in_sequence(const Shape &shape) const {
    return !Config::kPacked || Segments{nullptr, shape.batch}.is_sequence(segment);
  }

  // Where the sequence's first row is in the LSE.
  DEVICE i64 lse_row(const Shape &shape, int query_head) const {
    return (i64(tensor_batch()) * shape.heads + query_head) * shape.q_len + q_start;
  }
  // And in a RowScratch.
  DEVICE i64 scratch_row(const Shape &shape, const RowScratch &scratch, int query_head) const {
    const int start = Config::kPacked ? (q_start / scratch.granule + segment) * scratch.granule : 0;
    return (i64(tensor_batch()) * shape.heads + query_head) * scratch.rows_per_head + start;
  }
};

// The whole block calls this. It is a barrier. `faults` may be null.
DEVICE bool has_bad_offsets(const Shape &shape, u64 *faults) {
  return __syncthreads_or(
      finds_bad_offset(shape.q_offsets, shape.batch, shape.q_len, faults, Entry::kCuSeqlensQ) ||
      finds_bad_offset(shape.k_offsets, shape.batch, shape.kv_len, faults, Entry::kCuSeqlensK));
}

// For a packed tensor, by the whole grid.
DEVICE void fill_with_nan(const Rows &rows, int heads, int tokens) {
  fill_rows(i64(heads) * tokens, rows.width / 2, kNanBits,
            [&](i64 row) { return rows.at(0, row % heads, row / heads); });
}

// `Segments::segment_of_slot` by a whole warp, which tries 32 segments at a time.
DEVICE int find_segment(const Segments &segments, int slot, u32 tile_rows) {
  int first = 0;
#pragma unroll 1
  for (u32 count = segments.sequences + 2; count > 1;) {
    const u32 stride = ceil_div(count, 32), own = lane_index() * stride;
    const bool fits = own < count && segments.first_slot(first + own, tile_rows) <= slot;
    const u32 passed = (31 - __clz(__ballot_sync(kAllLanes, fits) | 1)) * stride;
    first += passed, count = lesser(stride, count - passed);
  }
  return uniform(first);
}

// Fills in all of `work` but its steps. False if no rows are there.
DEVICE bool locate(const Shape &shape, int batch, int head, int tile, int tile_rows, Work &work) {
  work = {0, batch, head, tile * tile_rows,
          0, 0,     0,    {shape.q_len, shape.kv_len, shape.q_offset, shape.left, shape.right}};
  if constexpr (Config::kPacked) {
    const Segments queries{shape.q_offsets, shape.batch, shape.q_len};
    const Segments keys{shape.k_offsets, shape.batch, shape.kv_len};
    const Segments &own = Config::kOwnsKeys ? keys : queries;
    work.segment = find_segment(own, tile, tile_rows);
    work.batch = clamp(work.segment - 1, 0, shape.batch - 1);
    work.first = uniform((tile - own.first_slot(work.segment, tile_rows)) * tile_rows);
    work.q_start = uniform(queries.start(work.segment));
    work.k_start = uniform(keys.start(work.segment));
    // Tokens outside every sequence see nothing, and so get zeros.
    const bool real = own.is_sequence(work.segment);
    work.band.q_len = uniform(real || !Config::kOwnsKeys ? queries.length(work.segment) : 0);
    work.band.kv_len = uniform(real || Config::kOwnsKeys ? keys.length(work.segment) : 0);
  }
  if (shape.bottom_right)
    work.band.offset += work.band.kv_len - work.band.q_len;
  return work.first >= 0 && work.first < work.own_length();
}

} // namespace attnkit
