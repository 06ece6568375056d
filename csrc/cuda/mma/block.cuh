// A block of the mma.sync kernels: it takes one tile of the schedule, and all its warps both load
// and multiply.
//
// Registers hold tiles as on Hopper: four warps share 64 rows. A warp may have its 16 rows in each
// of two such tiles, and then uses everything that it reads from shared memory twice.
//
// A kernel that spills is compiled again with kCrowded, which gives up some speed for registers.
#pragma once
#include "cuda/producer.cuh"

namespace attnkit {

using Element = Config::Element;
constexpr int kTiles = Config::kTilesPerWarp, kStages = Config::kStages;
constexpr int kOwn = Config::kOwnRows, kStreamed = Config::kStreamedRows;
// With kWarpPairs, which backward.cu explains, warps w and w + 4 have the same rows.
constexpr int kRowThreads = kOwn / kGroupRows / kTiles * kGroupThreads;
constexpr int kThreads = kRowThreads * (1 + Config::kWarpPairs);
static_assert(kThreads <= 2 * kGroupThreads);

// Where a kernel keeps a value that all its threads have: with kCrowded in shared memory, at
// `room`, which is slower but takes no registers from the tiles. The whole block calls this.
template <class T> DEVICE const T &keep(const T &value, void *room) {
  if (!Config::kCrowded)
    return value;
  if (threadIdx.x == 0)
    *static_cast<T *>(room) = value;
  __syncthreads();
  return *static_cast<const T *>(room);
}

// Which 64 of the block's rows one of the warp's tiles lies in.
DEVICE int group_of(int tile) {
  return (kRowThreads > kGroupThreads ? threadIdx.x / kGroupThreads * kTiles : 0) + tile;
}

// The first of the warp's rows in its first tile.
DEVICE int first_warp_row() {
  const u32 warp = threadIdx.x / 32;
  return (kRowThreads > kGroupThreads ? warp / 4 * kTiles * kGroupRows : 0) + warp % 4 * 16;
}

// One T for each of the warp's tiles.
template <class T> struct PerTile {
  T of[kTiles];

  DEVICE T &operator[](int tile) { return of[tile]; }
};
template <class Make> DEVICE auto per_tile(Make make) {
  if constexpr (kTiles == 1)
    return PerTile<decltype(make(0))>{{make(0)}};
  else
    return PerTile<decltype(make(0))>{{make(0), make(1)}};
}

// The steps of a run of query heads.
class StepWalk {
public:
  DEVICE StepWalk(const Work &work, const MaskTiles &mask, int first_head, int end_head)
      : work_(work), mask_(mask), head_(first_head), end_(end_head) {}

  // After the last step it gives some that start past every sequence's end, so they load nothing.
  DEVICE Step next() {
    Step step;
    bool found = Steps(work_, mask_, head_).next(place_, step);
#pragma unroll 1
    while (Config::kOwnsKeys && !found && head_ + 1 < end_) {
      place_ = {};
      found = Steps(work_, mask_, ++head_).next(place_, step);
      // Only a mask can give one head no steps and another some.
      if constexpr (!Config::kMask)
        break;
    }
    return found ? step : Step{kNowhere, 0, head_};
  }
  DEVICE static bool is_real(const Step &step) { return step.first != kNowhere; }

private:
  static constexpr int kNowhere = 1 << 29;

  const Work &work_;
  const MaskTiles &mask_;
  int head_;
  const int end_;
  Steps::Place place_;
};

} // namespace attnkit
