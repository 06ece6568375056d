// csrc/cuda/serving/instructions.cuh for the CPU, after the PTX manual.
#pragma once
#include "cuda/formats.cuh"
#include "cuda/hopper.cuh"

namespace attnkit {

inline void arrive_after_copies(Barrier &barrier) {
  const u32 &groups = end_copy_group();
  machine::defer(machine::kAnyTime, [&, own = groups, thread = threadIdx.x] {
    threadIdx.x = thread;
    machine::complete(machine::kCopies, groups - own);
    barrier.arrive();
  });
}

} // namespace attnkit
