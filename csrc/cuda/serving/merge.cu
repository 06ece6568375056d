// Merges the pieces of the jobs that were cut. A thread has four channels of a line, and shares
// that line's pieces with `sharers` - 1 other lanes.
#include "cuda/serving/blend.cuh"
#include "cuda/serving/lines.cuh"
#include "cuda/tiles.cuh"

namespace attnkit {

constexpr int kQuads = Config::kValueDim / 4, kInFlight = 4;

// Four channels of the output, whose rows may be aligned to 4 bytes only.
struct TwoWords {
  u32 x, y;
};
using Quad = Select<Config::kAligned, uint2, TwoWords>;

DEVICE float4 blended(Blend by, float4 sum, float4 part) {
  return {by.of(sum.x, part.x), by.of(sum.y, part.y), by.of(sum.z, part.z), by.of(sum.w, part.w)};
}

DEVICE void merge_quad(const Batch &batch, const Results &results, const MergeTask &task, u32 quad,
                       u32 sharers) {
  const u32 width = 32 / sharers, sharer = lane_index() / width;
  const int line = quad / kQuads, channel = quad % kQuads * 4;
  const int pieces = line < task.lines.count ? task.pieces : 0;

  SoftmaxRow row;
  float4 sum{};
  for (int first = sharer; first < pieces; first += kInFlight * sharers) {
    float2 weights[kInFlight];
    float4 parts[kInFlight] = {};
    FOR_UNROLLED (i, kInFlight) {
      const int piece = first + i * sharers;
      const i64 at = i64(task.slot(piece)) * results.piece_rows + line;
      weights[i] = piece < pieces ? results.piece_weights[at] : float2{-infinity(), 0.0f};
      if (piece < pieces)
        parts[i] =
            *reinterpret_cast<float4 *>(results.piece_outs + at * Config::kValueDim + channel);
    }
    FOR_UNROLLED (i, kInFlight)
      sum = blended(blend(row, weights[i].x, weights[i].y), sum, parts[i]);
  }
  for (u32 distance = width; distance < 32; distance *= 2) {
    const auto other = [&](float x) { return __shfl_xor_sync(kAllLanes, x, distance); };
    const float4 part{other(sum.x), other(sum.y), other(sum.z), other(sum.w)};
    const float max = other(row.max), weight = other(row.sum);
    sum = blended(blend(row, max, weight), sum, part);
  }
  if (pieces == 0 || sharer > 0)
    return;
  const Line own(task.lines, line);
  *reinterpret_cast<Quad *>(own.out(results) + channel) = {Config::Element::pack(sum.x, sum.y),
                                                           Config::Element::pack(sum.z, sum.w)};
  if (results.lse && channel == 0)
    own.lse(results, batch) = RowResult{1.0f, row.max, row.sum}.lse();
}

extern "C" __global__ __launch_bounds__(Config::kThreads,
                                        4) void attnkit_merge(PARAMETER Batch batch,
                                                              PARAMETER Results results,
                                                              u32 blocks_per_task, u32 sharers) {
  const MergeTask task = results.merge_tasks[blockIdx.x / blocks_per_task];
  if (task.pieces < 2)
    return;
  const u32 width = 32 / sharers, warps = Config::kThreads / 32;
  const u32 warp = blockIdx.x % blocks_per_task * warps + threadIdx.x / 32;
#pragma unroll 1
  for (u32 first = warp * width; first < task.lines.count * kQuads;
       first += blocks_per_task * warps * width)
    merge_quad(batch, results, task, first + lane_index() % width, sharers);
}

} // namespace attnkit
