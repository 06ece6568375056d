// The instruction that only Hopper's paged kernels use.
#pragma once
#include "cuda/formats.cuh"
#include "cuda/hopper.cuh"

namespace attnkit {

DEVICE void arrive_after_copies(Barrier &barrier) {
  asm volatile(
      "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
      : "memory");
}

} // namespace attnkit
