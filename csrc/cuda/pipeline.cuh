// How a block's producer warp and its consumer warpgroups hand work to each other.
#pragma once
#include "cuda/hopper.cuh"

namespace attnkit {

// One side's place in a ring of stages.
template <int kStages> class Cursor {
public:
  DEVICE u32 stage() const { return position_ / 2; }
  DEVICE u32 parity() const { return position_ % 2; }
  DEVICE void advance() { position_ = stage() == kStages - 1 ? parity() ^ 1 : position_ + 2; }

private:
  u32 position_ = 0; // one register for both
};

// A ring of stages. Whole warps call these, and each reading lane releases a stage once.
template <int kStages> struct Pipeline {
  Barrier full[kStages], empty[kStages];

  DEVICE void init(int writers, int reading_warps) {
    for (int stage = 0; stage < kStages; ++stage)
      full[stage].init(writers), empty[stage].init(32 * reading_warps);
  }
  // Waits until the stage may be written. Returns the barrier that announces it.
  DEVICE Barrier &acquire(Cursor<kStages> at) {
    empty[at.stage()].wait(at.parity() ^ 1);
    return full[at.stage()];
  }
  DEVICE void wait(Cursor<kStages> at) { full[at.stage()].wait(at.parity()); }
  // One arrival for the whole warp is no faster, and racecheck cannot follow it.
  DEVICE void release(Cursor<kStages> at) { empty[at.stage()].arrive(); }
};

// Waits until the copy engine has read all that this warp has staged for it in shared memory.
DEVICE void finish_staged_stores() {
  if (elect_one())
    wait_until_bulk_sources_are_read();
  __syncwarp();
}

// Two deep, so that the producer prepares a tile while the consumers finish the last. A
// `Work` starts with its number of `steps`.
template <class Work> struct WorkQueue {
  Work works[2];
  Pipeline<2> pipeline;

  DEVICE const Work &push(Cursor<2> &at, const Work &work) {
    Barrier &full = pipeline.acquire(at);
    Work &slot = works[at.stage()];
    if (elect_one()) {
      slot = work;
      full.arrive();
    }
    __syncwarp();
    at.advance();
    return slot;
  }
  DEVICE void close(Cursor<2> &at) { push(at, Work{-1}); }

  // Consumers leave the `Work` in shared memory: registers are dearer than the rare look-up.
  template <class Visit> DEVICE void drain(Visit visit) {
    for (Cursor<2> at;; at.advance()) {
      pipeline.wait(at);
      const int steps = uniform(works[at.stage()].steps);
      if (steps < 0)
        return;
      visit(works[at.stage()], steps);
      pipeline.release(at);
    }
  }
};

// Warpgroups issue their matmuls in turn, so that one's softmax runs beside another's matmuls.
template <int kGroups> class Turns {
public:
  DEVICE explicit Turns(int group) : group_(group) {
    if (group == kGroups - 1)
      pass();
  }
  DEVICE void take() const {
    if constexpr (kGroups > 1)
      named_barrier_wait(1 + group_, 2 * kGroupThreads);
  }
  DEVICE void pass() const {
    if constexpr (kGroups > 1)
      named_barrier_arrive(group_ == kGroups - 1 ? 1 : 2 + group_, 2 * kGroupThreads);
  }

private:
  int group_;
};

// Moves registers from a block's first warpgroup, which keeps kKept, to its kGroups others.
template <int kGroups, int kKept, int kBlocksPerUnit> struct Registers {
  static constexpr int kAtLaunch = 512 / (kGroups + 1) / kBlocksPerUnit / 8 * 8;

  DEVICE static void give() {
    if constexpr (kAtLaunch < 256)
      shrink_registers<kKept>();
  }
  DEVICE static void take() {
    if constexpr (kAtLaunch < 256)
      grow_registers<(kAtLaunch * (kGroups + 1) - kKept) / kGroups / 8 * 8>();
  }
};

// Runs `produce` on the first warp and `consume(group)` on the further warpgroups. `Split` is their
// `Registers`. Thread 0 must have initialised the barriers.
template <class Split, class Produce, class Consume>
DEVICE void specialise_warps(Produce produce, Consume consume) {
  fence_async_proxy();
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    Split::give();
    if (warp == 0)
      produce();
  } else {
    Split::take();
    consume(warp / 4 - 1);
  }
}

} // namespace attnkit
