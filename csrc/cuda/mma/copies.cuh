// How a block's threads together copy rows of a tensor to shared memory.
#pragma once
#include "cuda/mma/block.cuh"

namespace attnkit {

// One head's rows of one sequence.
struct SourceRows {
  const u8 *data;
  i64 stride;
  int length;
};

template <bool kKeys> DEVICE SourceRows rows_of(const Source &source, const Work &work, int head) {
  const int start = kKeys ? work.k_start : work.q_start;
  return {source.data + work.tensor_batch() * source.batch_stride + head * source.head_stride +
              start * source.row_stride,
          source.row_stride, kKeys ? work.band.kv_len : work.band.q_len};
}

// A thread's copy of 16 bytes. Without `cp.async` they wait in registers until `finish`, so that
// the thread can compute while they are on their way.
class UnitCopy {
public:
  DEVICE void start(u32 destination, const void *source, bool present) {
    if constexpr (Chip::kAsyncCopies)
      start_copy(destination, source, present);
    else
      held_ = present ? __ldg(static_cast<const uint4 *>(source)) : uint4{};
  }
  DEVICE void finish(u32 destination) const {
    if constexpr (!Chip::kAsyncCopies)
      store_shared(destination, held_);
  }

private:
  uint4 held_;
};

// Rows past the sequence's end and columns from kWidth on arrive as zeros. The tile is complete
// after `finish`, `wait_for_copies` and a barrier.
template <class Tile, int kWidth> class TileCopy {
  // Eight neighbouring threads take 128 bytes of a row.
  static constexpr int kRowsAtOnce = kThreads / 8, kRounds = ceil_div(Tile::kRows, kRowsAtOnce);

public:
  DEVICE void start(const Tile &tile, SourceRows rows, int first) {
    // Or every address is kept from step to step, in registers that the tiles need. The empty
    // statement stops the compiler from that, and a shuffle that changes nothing the assembler too.
    thread_ = Config::kCrowded ? __shfl_xor_sync(kAllLanes, threadIdx.x, 0) : threadIdx.x;
    asm volatile("" : "+r"(thread_));
    destination_ = tile.address(row(), column());
    const u8 *source = rows.data + u32(first + row()) * rows.stride + thread_ % 8 * 16;
    const int rows_left = rows.length - first - row();
    for_each_unit([&](int round, int chunk, u32 destination) {
      const bool in_row = (chunk + 1) * kChunk <= kWidth || chunk * kChunk + column() < kWidth;
      units_[round][chunk].start(destination, source + chunk * 2 * kChunk,
                                 in_row && round * kRowsAtOnce < rows_left);
      if (chunk == Tile::kChunks - 1)
        source += kRowsAtOnce * rows.stride;
    });
  }
  DEVICE void finish() const {
    for_each_unit([&](int round, int chunk, u32 to) { units_[round][chunk].finish(to); });
  }

private:
  DEVICE int row() const { return thread_ / 8; }
  DEVICE int column() const { return thread_ % 8 * 8; }

  template <class Visit> DEVICE void for_each_unit(Visit visit) const {
    FOR_UNROLLED (round, kRounds)
      if ((round + 1) * kRowsAtOnce <= Tile::kRows || round * kRowsAtOnce + row() < Tile::kRows)
        FOR_UNROLLED (chunk, Tile::kChunks)
          visit(round, chunk, destination_ + round * kRowsAtOnce * 128 + chunk * Tile::kChunkBytes);
  }

  u32 thread_, destination_;
  UnitCopy units_[kRounds][Tile::kChunks];
};

} // namespace attnkit
