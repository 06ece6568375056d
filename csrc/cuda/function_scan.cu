// Sorts a mask function's tiles into empty, full and mixed, for the kernel whose tiles Config
// gives. A block takes one line of the layout. Bounds settle most tiles, and the others are
// evaluated. The line of the first keys may be mixed throughout, so it has a block for each group
// of 32 tiles.
#include "cuda/slots.cuh"

namespace attnkit {

constexpr int kThreads = 512, kLanesPerTile = kThreads / 32;
constexpr int kOwn = Config::kOwnRows, kStreamed = Config::kStreamedRows;

// A broadcast axis has one slice.
struct FunctionScanShape {
  int heads;
  int blocks, extra_blocks; // of a slice: all, and those that share its first line with another
  int lines;                // from one slice to the next
};

template <class T> DEVICE T from_lane_across(const T &own, int lane_bits) {
  union {
    T value;
    u32 words[(sizeof(T) + 3) / 4];
  } both{own};
  for (u32 &word : both.words)
    word = __shfl_xor_sync(kAllLanes, word, lane_bits);
  return both.value;
}

// Over the rows, or with kOfKeys the keys, of a tile. kLanesPerTile neighbouring lanes share them.
template <bool kOfKeys> DEVICE auto extremes(const Captured &captured, const Work &work, int tile) {
  constexpr bool kIsOwn = kOfKeys == Config::kOwnsKeys;
  constexpr int kSize = kIsOwn ? kOwn : kStreamed;
  const int last = (kOfKeys ? work.band.kv_len : work.band.q_len) - 1;
  auto found = [] {
    if constexpr (kOfKeys)
      return KeyExtremes();
    else
      return RowExtremes();
  }();
#pragma unroll 4
  for (int line = threadIdx.x % kLanesPerTile; line < kSize; line += kLanesPerTile) {
    const int at = lesser(tile * kSize + line, last);
    found.include(captured, pair_at(work, work.head, kIsOwn ? at : 0, kIsOwn ? 0 : at));
  }
#pragma unroll
  for (int lane_bit = 1; lane_bit < kLanesPerTile; lane_bit *= 2)
    found.merge(from_lane_across(found, lane_bit));
  return found;
}

DEVICE TileBounds bounds_of(const Captured &captured, const Pair &pair, const RowExtremes &rows,
                            const KeyExtremes &keys) {
  return {captured, pair, rows, keys};
}
DEVICE TileBounds bounds_of(const Captured &captured, const Pair &pair, const KeyExtremes &keys,
                            const RowExtremes &rows) {
  return {captured, pair, rows, keys};
}

// Returns the tile's state, and leaves its bits in `bits` unless that is null.
DEVICE int evaluate(const Captured &captured, const Work &work, int first,
                    MaskWord<kStreamed> *bits) {
  bool shows = false, hides = false;
  for (int index = threadIdx.x; index < kOwn * 4; index += kThreads) {
    const int own = work.first + index / 4;
    const SlotBits band = band_slots(work, own, first);
    SlotBits outside;
    const SlotBits kept =
        band & mask_function_slots<8>(captured, work, work.head, own, first, outside);
    if (!Config::kOwnsKeys && (outside & band) && captured.faults)
      report_slot(captured, Entry::kMaskIndex, own, first, outside & band);
    shows |= kept != 0, hides |= kept != band;
    if (bits)
      bits[index] = kept;
  }
  return __syncthreads_or(shows) ? kVisible | (__syncthreads_or(hides) ? kHoles : 0) : 0;
}

extern "C" __global__ __launch_bounds__(kThreads) void attnkit_function_scan(
    PARAMETER Shape shape, PARAMETER Captured captured, PARAMETER MaskTiles tiles,
    PARAMETER FunctionScanShape slices, int *counter) {
  __shared__ u8 states[2][32];
  // The next kernel's `Schedule::counter` would otherwise take a launch to clear.
  if (counter && blockIdx.x == 0 && threadIdx.x == 0)
    *counter = 0;
  const u32 slice = blockIdx.x / slices.blocks;
  const int block = blockIdx.x % slices.blocks, own_tile = greater(block - slices.extra_blocks, 0);
  Work work;
  if ((Config::kPacked && has_bad_offsets(shape, nullptr)) ||
      !locate(shape, slice / slices.heads, slice % slices.heads, own_tile, kOwn, work))
    return;
  const TileRange range = work.streamed_tiles<kOwn, kStreamed>();
  if (!range.count())
    return;
  const auto own = extremes<Config::kOwnsKeys>(captured, work, work.first / kOwn);
  const i64 line = i64(slice) * slices.lines + own_tile;
  auto *const bits =
      static_cast<MaskWord<kStreamed> *>(tiles.bits) + line * tiles.bits_per_line * kOwn * 4;
  const bool is_shared = work.owns_first_keys();
  const int first_group = greater(range.begin / 32, is_shared ? block : 0);
  const int last_group = lesser((range.end - 1) / 32, is_shared ? block : range.end);
  int mixed = 0;
  // From the last tile to the first, which is how the next kernel counts the mixed ones.
  for (int group = last_group; group >= first_group; --group) {
    const int tile = group * 32 + threadIdx.x / kLanesPerTile;
    const auto streamed = extremes<!Config::kOwnsKeys>(captured, work, tile);
    const TileBounds bounds = bounds_of(captured, pair_at(work, work.head, 0, 0), own, streamed);
    const bool shows = bounds.shows && tile >= range.begin && tile < range.end;
    if (threadIdx.x % kLanesPerTile == 0)
      states[group % 2][tile % 32] = shows ? kVisible | (bounds.hides ? kHoles : 0) : 0;
    __syncthreads();
    const int guess = states[group % 2][lane_index()];
    TileStates found{__ballot_sync(kAllLanes, guess), __ballot_sync(kAllLanes, guess & kHoles)};
    for (u32 open = found.holes; open;) {
      const int place = 31 - __clz(open);
      open ^= 1u << place;
      const int mixed_tile = group * 32 + place;
      const bool has_room = (is_shared ? 0 : mixed) < tiles.bits_per_line;
      auto *const room = bits + i64(is_shared ? -1 - mixed_tile : mixed) * kOwn * 4;
      const int state = evaluate(captured, work, mixed_tile * kStreamed, has_room ? room : nullptr);
      found.visible ^= u32(!state) << place;
      found.holes ^= u32(!(state & kHoles)) << place;
      mixed += bool(state & kHoles);
    }
    if (threadIdx.x == 0)
      tiles.states[line * tiles.states_per_line + group] = found;
  }
}

} // namespace attnkit
