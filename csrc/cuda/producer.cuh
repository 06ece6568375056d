// The producer warp's tools. A block owns a tile of one axis and streams tiles of the other past
// it. Only the producer knows about schedules, packing and empty mask tiles: consumers get a
// `Work`, then that many `Step`s.
#pragma once
#include "common/dropout.h"
#include "common/functions.h"
#include "cuda/pipeline.cuh"
#include "cuda/tiles.cuh"
#include "cuda/work.cuh"

namespace attnkit {

struct alignas(16) Step {
  int first; // streamed row, within the sequence
  int flags;
  int head; // of the queries
  int mask_tile;
  Dropout dropout;
  float slope; // of ALiBi
};

// Hands a step to the consumers.
DEVICE void write_step(Step &to, const Step &step, const Work &work, const Scoring &scoring) {
  to.first = step.first, to.flags = step.flags, to.head = step.head, to.mask_tile = step.mask_tile;
  if constexpr (Config::kDropout)
    to.dropout = Dropout(scoring.dropout_seed(), work.batch, step.head, scoring.drop_threshold);
  if constexpr (Config::kAlibi)
    to.slope = scoring.slopes[work.batch * i64(scoring.slope_batch_stride) +
                              step.head * i64(scoring.slope_head_stride)];
}

// Many masks let every row see the first few keys. A tile of those must not be left to the end.
DEVICE RankedTile first_keys_first(const TileOrder &order, int index, int tail) {
  if (index < order.heads)
    return {index, 0};
  const TileOrder others{order.heads, order.tiles - 1, order.section};
  const auto [head, rank] = others.longest_first(index - order.heads, tail);
  return {head, rank + 1};
}

// Calls `visit(work)` for a place in the schedule, if it has any rows. A pair has a `second` tile.
template <class Visit>
DEVICE void visit_work(const Shape &shape, const Schedule &schedule, int index, bool second,
                       Visit &visit) {
  const TileOrder &order = schedule.order;
  const auto [head, rank] = schedule.paired ? order.paired(index, second)
                            : Hook::kMask && Config::kOwnsKeys
                                ? first_keys_first(order, index, schedule.tail)
                                : order.longest_first(index, schedule.tail);
  const int tile = Config::kOwnsKeys ? rank : order.tiles - 1 - rank;
  const u32 heads = schedule.heads_per_batch;
  Work work;
  if (rank >= 0 && locate(shape, head / heads, head % heads, tile, Config::kOwnRows, work))
    visit(work);
}

// Calls `visit(work)` for each tile that falls to this block.
template <class Visit>
DEVICE void for_each_work(const Shape &shape, const Schedule &schedule, Visit visit) {
  const TileOrder &order = schedule.order;
  const int count = schedule.paired ? order.pair_count() : order.count();
  bool second = false;
  for (int index = blockIdx.x; index < count;) {
    visit_work(shape, schedule, index, second, visit);
    second = schedule.paired && !second;
    if (second)
      continue;
    if (schedule.counter)
      index = gridDim.x + uniform(lane_index() == 0 ? atomicAdd(schedule.counter, 1) : 0);
    else
      index += 2 * (gridDim.x - u32(index) % gridDim.x) - 1;
  }
}

// The steps of one query head, last tile first: for a causal row that is its diagonal.
class Steps {
public:
  DEVICE Steps(const Work &work, const MaskTiles &mask, int head)
      : mask_(mask), head_(head), first_keys_(Hook::kMask && work.owns_first_keys()) {
    constexpr int kOwn = Config::kOwnRows;
    range_ = work.streamed_tiles<kOwn, Config::kStreamedRows>();
    // Absent keys would reach dQ, and absent rows would index past a float mask.
    if ((Config::kOwnsKeys || Config::kFloatMask) && work.first + kOwn > work.own_length())
      range_.full_end = 0;
    const int first_slot = Config::kPacked ? work.own_start() / kOwn + work.segment : 0;
    line_ = work.tensor_batch() * mask.batch_stride + head * mask.head_stride +
            (first_slot + work.first / kOwn) * mask.own_stride;
  }

  // A template, since Turing has no `__reduce_add_sync`.
  template <class Count = int> DEVICE Count count() const {
    if constexpr (!Config::kMask)
      return range_.count();
    Count count = 0;
#pragma unroll 1
    for (int top = last_group(); top * 32 + 32 > range_.begin; top -= 32)
      count += __popc(visible_in(top - lane_index()));
    return __reduce_add_sync(kAllLanes, count);
  }

  // Without a mask they can also go `upwards`, from the first tile.
  template <class Visit> DEVICE void for_each(Visit visit, bool upwards = false) const {
    if constexpr (!Config::kMask) {
#pragma unroll 1
      for (int down = range_.end - 1; down >= range_.begin; --down) {
        const int tile = upwards ? range_.begin + range_.end - 1 - down : down;
        visit(Step{tile * Config::kStreamedRows, edge_flag(tile), head_});
      }
    } else {
      int mixed = 0;
#pragma unroll 1
      for (int end = range_.end; end > range_.begin;) {
        if (find_visible(end))
          visit(masked_step(end, mixed));
      }
    }
  }

  // The same steps, one for each call. False if there are no more.
  struct Place {
    int end = 1 << 30, mixed = 0;
  };
  DEVICE bool next(Place &place, Step &step) const {
    int &end = place.end = lesser(place.end, range_.end);
    if constexpr (Config::kMask) {
#pragma unroll 1
      while (end > range_.begin)
        if (find_visible(end))
          return step = masked_step(end, place.mixed), true;
      return false;
    }
    --end;
    step = {end * Config::kStreamedRows, edge_flag(end), head_};
    return end >= range_.begin;
  }

private:
  // Moves `end` back to the last tile before it that is not empty, or else past 32 groups of them.
  DEVICE bool find_visible(int &end) const {
    // Each lane looks at one group, so a long run of empty tiles is soon passed.
    const int top = (end - 1) >> 5;
    const u32 own = visible_in(top - lane_index(), end), lanes = __ballot_sync(kAllLanes, own);
    if (!lanes) {
      end = (top - 31) * 32;
      return false;
    }
    const int lane = __ffs(lanes) - 1;
    end = (top - lane) * 32 + 31 - __clz(__shfl_sync(kAllLanes, own, lane));
    return true;
  }

  DEVICE bool is_scanned() const { return Hook::kMask || mask_.states; }
  DEVICE int last_group() const { return (range_.end - 1) >> 5; }
  DEVICE const TileStates &states(int group) const {
    return mask_.states[i64(line_) * mask_.states_per_line + group * mask_.streamed_stride];
  }
  // A bit for each of a group's 32 tiles that is in the range, before `end`, and not empty.
  DEVICE u32 visible_in(int group, int end) const {
    const auto before = [&](int tile) {
      return u32((1ull << clamp(tile - group * 32, 0, 32)) - 1);
    };
    const u32 in_range = before(end) & ~before(range_.begin);
    return in_range && is_scanned() ? states(group).visible & in_range : in_range;
  }
  DEVICE u32 visible_in(int group) const { return visible_in(group, range_.end); }
  DEVICE int edge_flag(int tile) const { return range_.is_full(tile) ? 0 : kBandEdge; }

  // `mixed` counts a function's tiles with holes.
  DEVICE Step masked_step(int tile, int &mixed) const {
    if (!is_scanned())
      return {tile * Config::kStreamedRows, edge_flag(tile) | kHoles | kBiased | kNoBits, head_};
    const TileStates &group = states(tile / 32);
    const bool has_holes = group.holes >> tile % 32 & 1;
    const int place = first_keys_ ? -1 - tile : Hook::kMask ? mixed : tile * mask_.streamed_stride;
    int flags = edge_flag(tile) | (has_holes ? kHoles : 0);
    if (Config::kFloatMask && group.biased >> tile % 32 & 1)
      flags |= kBiased;
    if (Hook::kMask && has_holes && (first_keys_ ? 0 : mixed++) >= mask_.bits_per_line)
      flags |= kNoBits;
    return {tile * Config::kStreamedRows, flags, head_, line_ * mask_.bits_per_line + place};
  }

  const MaskTiles &mask_;
  TileRange range_;
  int head_, line_;
  bool first_keys_;
};

// The coordinates on a map's row and batch axes of a box of `rows`, from `first` on in a sequence.
// A packed tensor's map has a row axis one box long and steps by tokens on its batch axis, so the
// box can be slid until the next sequence's rows fall outside the map.
struct BoxPlace {
  int row, outer;
};
DEVICE BoxPlace box_place(int rows, int batch, int start, int length, int first) {
  const int present = lesser(length - first, rows);
  return Config::kPacked ? BoxPlace{rows - present, start + first + present}
                         : BoxPlace{first, batch};
}

// Starts copying rows from `first` on of a sequence. Rows past its end arrive as zeros.
template <class Tile>
DEVICE void load_tile(Tile &tile, const TensorMap &map, Barrier &done, int batch, int head,
                      int start, int length, int first) {
  const auto [row, outer] = box_place(Tile::kRows, batch, start, length, first);
  FOR_UNROLLED (chunk, Tile::kChunks)
    map.load(tile.chunks[chunk], done, chunk * kChunk, row, head, outer);
}

template <class Tile>
DEVICE void load_query_rows(Tile &tile, const TensorMap &map, Barrier &done, const Work &work,
                            int head, int first) {
  load_tile(tile, map, done, work.batch, head, work.q_start, work.band.q_len, first);
}

template <class Tile>
DEVICE void load_key_rows(Tile &tile, const TensorMap &map, Barrier &done, const Work &work,
                          int kv_head, int first) {
  load_tile(tile, map, done, work.batch, kv_head, work.k_start, work.band.kv_len, first);
}

} // namespace attnkit
