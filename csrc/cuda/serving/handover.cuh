// Passes a tile's weights, and a factor for each line, from the threads of one warpgroup to the
// same threads of another.
#pragma once
#include "cuda/pipeline.cuh"
#include "cuda/tiles.cuh"

namespace attnkit {

template <class Weights> struct Handover {
  uint4 words[Weights::kSteps][kGroupThreads];
  float2 factors[kGroupThreads];
  Pipeline<1> pipeline;

  DEVICE void init() { pipeline.init(kGroupThreads, 4); }

  DEVICE void write(Cursor<1> at, float2 own_factors, const Weights *weights = nullptr) {
    pipeline.acquire(at);
    factors[thread()] = own_factors;
    if (weights)
      FOR_UNROLLED (step, Weights::kSteps) {
        const u32(&pairs)[4] = weights->pairs[step];
        words[step][thread()] = {pairs[0], pairs[1], pairs[2], pairs[3]};
      }
  }
  DEVICE void send(Cursor<1> &at) {
    pipeline.full[0].arrive();
    at.advance();
  }

  DEVICE float2 receive(Cursor<1> &at, Weights *weights = nullptr) {
    pipeline.wait(at);
    const float2 own_factors = factors[thread()];
    if (weights)
      FOR_UNROLLED (step, Weights::kSteps) {
        const uint4 x = words[step][thread()];
        u32(&pairs)[4] = weights->pairs[step];
        pairs[0] = x.x, pairs[1] = x.y, pairs[2] = x.z, pairs[3] = x.w;
      }
    pipeline.release(at);
    at.advance();
    return own_factors;
  }

private:
  DEVICE static u32 thread() { return threadIdx.x % kGroupThreads; }
};

} // namespace attnkit
