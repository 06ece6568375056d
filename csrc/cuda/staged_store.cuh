// Stores results through shared memory, so that a warp goes on while the copy engine writes them.
#pragma once
#include "cuda/producer.cuh"

namespace attnkit {

// A warp's share of a register tile.
template <int kColumns> using WarpRows = SharedTile<16, kColumns>;

// Starts storing the warp's rows of a warpgroup's tile, which begins at row `first` of a sequence.
// `map` has boxes of 16 rows, and clips them as it does for `load_tile`. Before the block ends, the
// warp must call `finish_staged_stores`.
template <class Element, int kColumns, class Sums>
DEVICE void start_staged_store(WarpRows<kColumns> &room, const Sums &sums, const TensorMap &map,
                               int batch, int head, int start, int length, int first) {
  finish_staged_stores();
  const u32 lane = fresh_lane_index();
  FOR_UNROLLED (step, kColumns / 16) {
    const float *x = sums.values + 8 * step;
    const u32 words[4] = {Element::pack(x[0], x[1]), Element::pack(x[2], x[3]),
                          Element::pack(x[4], x[5]), Element::pack(x[6], x[7])};
    store_matrices(room.address(lane % 16, step * 16 + lane / 16 * 8), words);
  }
  fence_async_proxy();
  __syncwarp();
  first += uniform(threadIdx.x / 32) % 4 * 16;
  if (first < length && elect_one()) {
    const auto [row, outer] = box_place(16, batch, start, length, first);
    FOR_UNROLLED (chunk, WarpRows<kColumns>::kChunks)
      map.store(room.chunks[chunk], chunk * kChunk, row, head, outer);
    commit_bulk_stores();
  }
}

} // namespace attnkit
