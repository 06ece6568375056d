// Copies FP8 values to bfloat16, which holds them exactly. A thread takes 16 channels of a row.
#include "cuda/arguments.cuh"
#include "cuda/formats.cuh"

namespace attnkit {

// The outer axes are in the order of their strides, whatever they mean.
struct WidenShape {
  u32 batch, heads, rows;
};

// `from` counts in pairs of channels.
extern "C" __global__ __launch_bounds__(Config::kThreads) void attnkit_widen(Rows from, Rows to,
                                                                             WidenShape shape) {
  constexpr u32 kPerRow = Config::kValueDim / 16;
  const u64 index = u64(blockIdx.x) * Config::kThreads + threadIdx.x;
  const u64 line = index / kPerRow, slice = line / shape.rows, batch = slice / shape.heads;
  if (batch >= shape.batch)
    return;
  const int head = slice - batch * shape.heads, row = line - slice * shape.rows;
  const uint4 x = reinterpret_cast<const uint4 *>(from.at(batch, head, row))[index % kPerRow];
  uint4 *wide = reinterpret_cast<uint4 *>(to.at(batch, head, row)) + index % kPerRow * 2;
  constexpr auto widen = widen_four<Config::Element, BFloat16>;
  const uint2 a = widen(x.x), b = widen(x.y), c = widen(x.z), d = widen(x.w);
  wide[0] = {a.x, a.y, b.x, b.y};
  wide[1] = {c.x, c.y, d.x, d.y};
}

} // namespace attnkit
