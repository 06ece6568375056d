// dQ in the fused backward pass. A block owns keys, so every step yields a partial dQ = dS K that
// is added to float32 sums in global memory. dS passes through shared memory, because each
// warpgroup computes some columns of dQ from all warpgroups' keys.
#pragma once
#include "cuda/pipeline.cuh"
#include "cuda/query_sums.cuh"

namespace attnkit {

// It runs one step behind the rest, so that no warpgroup waits for another's current softmax.
template <class Element, class KeyTile, int kQueries, bool kStaged> class QueryGradient {
  using ScoreBuffer = SharedTile<KeyTile::kRows, kQueries>;
  static constexpr int kGroups = KeyTile::kRows / kGroupRows;

public:
  // Two tiles of dS. With kStaged, each warp also has room for sums that the copy engine adds.
  static constexpr int kRoomBytes =
      2 * sizeof(ScoreBuffer) + kStaged * 4 * kGroups * kWarpSumVectors * sizeof(float4);

  DEVICE QueryGradient(u8 *room, Pipeline<2> &pipeline, const KeyTile &keys, int group)
      : d_scores_(reinterpret_cast<ScoreBuffer *>(room)), pipeline_(pipeline), keys_(keys),
        group_(group) {}

  DEVICE void publish(const Fragments<Element, kQueries> &d_scores, int lane) {
    Barrier &full = pipeline_.acquire(write_at_);
    d_scores.store(d_scores_[write_at_.stage()], group_ * kGroupRows, lane);
    fence_async_proxy();
    __syncwarp();
    if (elect_one())
      full.arrive();
    write_at_.advance();
  }

  DEVICE void wait() { pipeline_.wait(read_at_); }

  DEVICE void start(SumBlock &partial, int round = 0) {
    const u32 block = lesser(round * kGroups + group_, kBlocks - 1);
    start_matmul<Element, false>(partial,
                                 mn_major(d_scores_[read_at_.stage()], block / KeyTile::kChunks),
                                 mn_major(keys_, block % KeyTile::kChunks));
  }

  // kPending matmuls were started after `start`. `row` is the step's first in the RowScratch.
  template <int kPending> DEVICE void finish(SumBlock &partial, float4 *sums, i64 row) {
    finish_matmuls<kPending>(partial);
    FOR_UNROLLED (round, kRounds) {
      // A block that is left over goes to the two warpgroups in turn.
      const bool is_left_over = (round + 1) * kGroups > kBlocks;
      const bool takes_it = !is_left_over || group_ == read_at_.stage();
      if (round > 0 && takes_it) {
        start(partial, round);
        finish_matmuls<0>(partial);
      }
      if (round == kRounds - 1)
        pipeline_.release(read_at_);
      const int block = is_left_over ? kBlocks - 1 : round * kGroups + group_;
      if (takes_it)
        add(partial, warp_sums(sums, u64(row) / kGroupRows * KeyTile::kChunks + block));
    }
    read_at_.advance();
  }

  // With kStaged, where this warp puts its sums for the copy engine.
  DEVICE float4 *warp_room() const {
    return reinterpret_cast<float4 *>(d_scores_ + 2) + (threadIdx.x / 32 - 4) * kWarpSumVectors;
  }

  // Shared memory must outlive the copies that read it.
  DEVICE void drain() const {
    if constexpr (kStaged)
      finish_staged_stores();
  }

private:
  static constexpr int kBlocks = kQueries / kGroupRows * KeyTile::kChunks;
  static constexpr int kRounds = (kBlocks + kGroups - 1) / kGroups;

  DEVICE void add(const SumBlock &partial, float4 *destination) {
    const auto vector = [&](int i) {
      const float *x = partial.values + 4 * i;
      return float4{x[0], x[1], x[2], x[3]};
    };
    if constexpr (kStaged) {
      float4 *staged = warp_room();
      drain();
      FOR_UNROLLED (i, kSumVectors)
        staged[32 * i + lane_index()] = vector(i);
      fence_async_proxy();
      __syncwarp();
      if (elect_one())
        bulk_add(destination, staged, kWarpSumVectors * sizeof(float4)), commit_bulk_stores();
    } else {
      FOR_UNROLLED (i, kSumVectors)
        atomic_add(destination + 32 * i + lane_index(), vector(i));
    }
  }

  ScoreBuffer *d_scores_;
  Pipeline<2> &pipeline_;
  const KeyTile &keys_;
  const int group_;
  Cursor<2> write_at_, read_at_;
};

} // namespace attnkit
