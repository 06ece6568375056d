// Prepares each query row for the backward kernels. A wave takes 16 rows.
#include "common/softmax.h"
#include "hip/dense/magnitudes.h"
#include "hip/tensor.h"

namespace attnkit {

using Element = ELEMENT;
using Chunk = Vector<Element, 8>;
constexpr int kThreads = 256, kRows = kThreads / kWaveSize * kLines;

// The tensors without strides are contiguous.
struct PreprocessParams {
  Tensor<const Element> out, d_out;
  const float *lse, *d_lse; // the second may be null
  float *shift;             // turns a score into the base-2 logarithm of its weight
  float *large_lse;         // 0 unless the LSE is large. Then this is the LSE, and `shift` is 0
  float *delta;             // the weighted mean of the weights' gradients, less d_lse
  // Whether backward_queries.hip will compute that mean, so that `delta` is only -d_lse here.
  bool mean_comes_later;
  Quad *d_q_sums; // to be cleared for the fused form, or null
  u64 count;
  u32 heads, length, head_dim, value_dim;

  // With kFlushesDenormals only.
  Measurements measurements;
  DenormalGuard *denormal_guard;
  Chunk *scaled_d_out; // for float16
};

KERNEL(kThreads, 1) attnkit_backward_preprocess(const PreprocessParams p) {
  const float gain = kFlushes<Element> ? p.measurements.loss_scale() : 1.0f;
  if (kFlushesDenormals && workgroup_index() == 0 && wave_index() == 0)
    *p.denormal_guard = {fast_reciprocal(gain), p.measurements.need_float32<Element>()};

  const u64 wanted = u64(workgroup_index()) * kRows + wave_index() * kLines + lane_line();
  const u64 index = lesser(wanted, p.count - 1);
  const u32 slice = index / p.length;
  const Span row{int(slice / p.heads), int(index - u64(slice) * p.length), 1};
  const auto *out = reinterpret_cast<const Chunk *>(p.out.rows<1>(row, slice % p.heads).data);
  const auto *d_out = reinterpret_cast<const Chunk *>(p.d_out.rows<1>(row, slice % p.heads).data);
  const float lse = p.lse[index];
  const bool empty = lse == -infinity(), large = is_large(lse) && !empty;

  float dot = 0;
  for (u32 chunk = lane_group(); chunk < p.value_dim / 8; chunk += 4) {
    const Chunk a = out[chunk];
    Chunk b = d_out[chunk];
    if constexpr (kFlushes<Element>) {
      UNROLL for (int i = 0; i < 8; i++) { b[i] = float(b[i]) * gain; }
      p.scaled_d_out[index * (p.value_dim / 8) + chunk] = b;
    }
    UNROLL for (int i = 0; i < 8; i++) { dot += float(a[i]) * float(b[i]); }
  }
  // Weights that are recomputed from a large LSE may not add up to 1, so such a row keeps the mean
  // that its output gives.
  dot = line_sum(p.mean_comes_later && !large ? 0.0f : dot);
  if (wanted >= p.count)
    return;
  // After bad offsets the LSE is NaN, and no kernel adds to these sums.
  for (u32 quad = lane_group(); p.d_q_sums && quad < p.head_dim / 4; quad += 4)
    p.d_q_sums[index * (p.head_dim / 4) + quad] = lse == lse ? 0.0f : lse;
  if (lane_group() == 0) {
    p.shift[index] = empty ? -infinity() : large ? 0.0f : -kLog2E * lse;
    p.large_lse[index] = large ? lse : 0.0f;
    p.delta[index] = empty ? 0.0f : dot - (p.d_lse ? p.d_lse[index] * gain : 0.0f);
  }
}

} // namespace attnkit
