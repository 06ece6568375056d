// The two numbers for each query row that the backward kernels need. A wave takes 16 rows.
#include "hip/tensor.h"

namespace attnkit {

using Element = ELEMENT;
constexpr int kThreads = 256, kRows = kThreads / kWaveSize * kLines;

struct RowTermsParams {
  Tensor<const Element> out, d_out;
  const float *lse, *d_lse; // contiguous, like the results; d_lse may be null
  float *shift;             // turns a score into the base-2 logarithm of its weight
  float *delta;             // the weighted mean of the weights' gradients, less d_lse
  u64 count;
  u32 heads, length, channels;
};

KERNEL(kThreads, 1) attnkit_row_terms(const RowTermsParams p) {
  const u64 wanted = u64(workgroup_index()) * kRows + wave_index() * kLines + lane_line();
  const u64 index = lesser(wanted, p.count - 1);
  const u32 slice = index / p.length;
  const Span row{int(slice / p.heads), int(index - u64(slice) * p.length), 1};
  using Chunk = Vector<Element, 8>;
  const auto *out = reinterpret_cast<const Chunk *>(p.out.rows<1>(row, slice % p.heads).data);
  const auto *d_out = reinterpret_cast<const Chunk *>(p.d_out.rows<1>(row, slice % p.heads).data);

  float dot = 0;
  for (u32 chunk = lane_group(); chunk < p.channels / 8; chunk += 4) {
    const Chunk a = out[chunk], b = d_out[chunk];
    UNROLL for (int i = 0; i < 8; i++) { dot += float(a[i]) * float(b[i]); }
  }
  dot = line_sum(dot);
  if (wanted < p.count && lane_group() == 0) {
    const bool empty = p.lse[index] == -infinity();
    p.shift[index] = empty ? -infinity() : -kLog2E * p.lse[index];
    p.delta[index] = empty ? 0.0f : dot - (p.d_lse ? p.d_lse[index] : 0.0f);
  }
}

} // namespace attnkit
