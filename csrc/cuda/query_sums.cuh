// How the fused backward pass lays out its float32 sums of dQ in global memory.
#pragma once
#include "cuda/tiles.cuh"

namespace attnkit {

// The sums are kept in register order, so that a warp's part of a 64x64 block is contiguous.
using SumBlock = Accumulator<kChunk>;
constexpr int kSumVectors = kChunk / 8, kWarpSumVectors = 32 * kSumVectors;

DEVICE float4 *warp_sums(float4 *sums, i64 block, u32 warp = threadIdx.x / 32 % 4) {
  return sums + (block * 4 + warp) * kWarpSumVectors;
}

// A vector is a thread's four entries in eight columns. Hopper adds it at once. Other chips add one
// float at a time, so they keep each of the four beside those of the other lanes.
DEVICE float *sum_entry(float4 *warp_sums, int vector, int entry) {
  return reinterpret_cast<float *>(warp_sums) + (vector * 4 + entry) * 32 + lane_index();
}
DEVICE float4 read_sum_vector(float4 *warp_sums, int vector) {
  if constexpr (Chip::kHopper)
    return __ldg(warp_sums + vector * 32 + lane_index());
  const auto read = [&](int entry) { return __ldg(sum_entry(warp_sums, vector, entry)); };
  return {read(0), read(1), read(2), read(3)};
}

} // namespace attnkit
