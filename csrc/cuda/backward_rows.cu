// What the backward does row by row, before and after its passes. A block takes one granule of the
// RowScratch, and the grid covers them all. All its threads share out a mask's gradient.
#include "common/softmax.h"
#include "cuda/query_sums.cuh"
#include "cuda/work.cuh"

namespace attnkit {

using Element = Config::Element;
constexpr int kChunks = (Config::kHeadDim + kChunk - 1) / kChunk;

constexpr int kMostThreads = 4 * (Chip::kHopper ? 192 : 128); // for the largest granule
// Left to itself (0), the assembler for some chips spills so as to fit more blocks on a unit.
constexpr int kLeastBlocks = Chip::kHopper ? 0 : 1;

// Neighbouring blocks take the heads of the same tokens, which models store side by side.
DEVICE bool locate_granule(const Shape &shape, const RowScratch &scratch, Work &work) {
  const u32 granules = scratch.rows_per_head / scratch.granule, heads = shape.heads;
  const u32 granule = blockIdx.x / heads, batch = granule / granules;
  return batch < (Config::kPacked ? 1 : shape.batch) &&
         locate(shape, batch, blockIdx.x % heads, granule % granules, scratch.granule, work);
}

template <class Visit> DEVICE void for_each_entry(i64 count, Visit visit) {
  for (i64 index = blockIdx.x * i64(blockDim.x) + threadIdx.x; index < count;
       index += gridDim.x * i64(blockDim.x))
    visit(index);
}

DEVICE void round_mask_gradient(const MaskGradient &gradient) {
  for_each_entry(gradient.count, [&](i64 index) {
    float sum = 0.0f;
    for (int copy = 0; copy < gradient.copies; ++copy)
      sum += gradient.sums[copy * gradient.count + index];
    if (gradient.type == MaskType::kFloat64)
      static_cast<double *>(gradient.rounded)[index] = sum;
    else if (gradient.type == MaskType::kFloat32)
      static_cast<float *>(gradient.rounded)[index] = sum;
    else
      static_cast<u16 *>(gradient.rounded)[index] =
          gradient.type == MaskType::kFloat16 ? Float16::pack(sum, sum) : BFloat16::pack(sum, sum);
  });
}

DEVICE float dot(uint4 a, uint4 b) {
  const u32 left[4] = {a.x, a.y, a.z, a.w}, right[4] = {b.x, b.y, b.z, b.w};
  float sum = 0.0f;
  FOR_UNROLLED (i, 8)
    sum += Element::widen(left[i / 2] >> i % 2 * 16) * Element::widen(right[i / 2] >> i % 2 * 16);
  return sum;
}

// A quad of lanes for each row of the granule.
extern "C" __global__ __launch_bounds__(kMostThreads, kLeastBlocks) void attnkit_backward_prepare(
    Shape shape, RowScratch scratch, Rows out, Rows d_out, const float *d_lse,
    MaskGradient d_mask) {
  for_each_entry(d_mask.count * d_mask.copies, [&](i64 index) { d_mask.sums[index] = 0.0f; });
  if (blockIdx.x == 0 && threadIdx.x < RowScratch::kCounters)
    scratch.counters[threadIdx.x] = 0;
  if (Config::kPacked && blockIdx.x == 0) {
    // The forward pass has reported them.
    const bool bad = has_bad_offsets(shape, nullptr);
    if (threadIdx.x == 0)
      *scratch.bad_offsets = bad;
  }
  Work work;
  if (!locate_granule(shape, scratch, work))
    return;
  const int row = work.first + threadIdx.x / 4, token = work.q_start + row;
  const int batch = work.tensor_batch();
  const bool present = row < work.band.q_len;

  const i64 index = work.lse_row(shape, work.head) + row;
  const float row_lse = present ? scratch.lse[index] : -infinity();
  const bool empty = row_lse == -infinity();

  // The loads of up to 128 columns all start before the first is used, and dQ is cleared meanwhile.
  constexpr int kBlocks = Config::kValueDim / 32, kAtOnce = lesser(kBlocks, 4);
  const i64 first = work.scratch_row(shape, scratch, work.head) + work.first;
  float delta = 0.0f;
  FOR_UNROLLED (round, ceil_div(kBlocks, kAtOnce)) {
    uint4 outs[kAtOnce] = {}, d_outs[kAtOnce] = {};
    FOR_UNROLLED (i, kAtOnce) {
      const int column = (round * kAtOnce + i) * 32 + threadIdx.x % 4 * 8;
      const auto read = [&](const Rows &rows) {
        return __ldg(reinterpret_cast<const uint4 *>(rows.at(batch, work.head, token) + column));
      };
      if (present && column < out.width)
        outs[i] = read(out), d_outs[i] = read(d_out);
    }
    if (round == 0 && scratch.d_query) {
      float4 *sums = scratch.d_query + first * (kChunks * kChunk / 4);
      FOR_UNROLLED (i, kChunks * kChunk / 16)
        sums[i * blockDim.x + threadIdx.x] = {};
    }
    FOR_UNROLLED (i, kAtOnce)
      delta += dot(outs[i], d_outs[i]);
  }
  delta = quad_sum(delta);
  const bool marked = __syncthreads_or(!empty && is_large(row_lse));

  if (threadIdx.x % 4 == 0) {
    RowPair &pair = scratch.pairs[first / 2 + threadIdx.x / 8];
    const float lse_log2 = empty ? infinity() : row_lse * kLog2E;
    pair.lse[row % 2] = RowPair::marked(marked ? 0.0f : lse_log2, marked);
    pair.delta[row % 2] = empty ? 0.0f : delta - (d_lse ? d_lse[index] : 0.0f);
  }
}

// Rounds the fused form's sums to dQ, and a mask's gradient. A warpgroup for every 64 rows of the
// granule.
extern "C" __global__ __launch_bounds__(256, kLeastBlocks) void attnkit_backward_finish(
    Shape shape, RowScratch scratch, Rows d_query, float scale, MaskGradient d_mask) {
  if (d_mask.rounded)
    round_mask_gradient(d_mask);
  if (Config::kPacked && *scratch.bad_offsets)
    return fill_with_nan(d_query, shape.heads, shape.q_len);
  Work work;
  if (!Config::kFused || !locate_granule(shape, scratch, work))
    return;
  const int first = work.first + threadIdx.x / kGroupThreads * kGroupRows;
  const i64 blocks = (work.scratch_row(shape, scratch, work.head) + first) / kGroupRows * kChunks;
  Accumulator<Config::kHeadDim> sums;
  FOR_UNROLLED (i, Config::kHeadDim / 8) {
    float4 *block = warp_sums(scratch.d_query, blocks + i / kSumVectors);
    const float4 x = read_sum_vector(block, i % kSumVectors);
    float *values = sums.values + 4 * i;
    values[0] = x.x, values[1] = x.y, values[2] = x.z, values[3] = x.w;
  }
  FOR_UNROLLED (half, 2) {
    const int row = first + thread_row(half);
    store_row<Element>(sums, half, scale,
                       d_query.at(work.tensor_batch(), work.head, work.q_start + row),
                       row < work.band.q_len ? d_query.width : 0);
  }
}

} // namespace attnkit
