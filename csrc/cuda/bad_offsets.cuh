// Bad offsets do not say which sequence a token is in, so all of the call's results become NaN.
#pragma once
#include "common/faults.h"
#include "cuda/instructions.cuh"

namespace attnkit {

// Whether this thread finds one. A block's threads share the offsets out.
DEVICE bool finds_bad_offset(const int *offsets, int sequences, int tokens, u64 *faults,
                             Entry entry) {
#pragma unroll 1
  for (int index = threadIdx.x; index <= sequences; index += blockDim.x)
    if (is_bad_offset(offsets, index, tokens)) {
      if (faults)
        report_fault(faults, entry, index);
      return true;
    }
  return false;
}

// The whole grid writes `width` copies of `value` to each of `rows` rows.
template <class T, class RowAt> DEVICE void fill_rows(i64 rows, int width, T value, RowAt row_at) {
#pragma unroll 1
  for (i64 index = blockIdx.x * i64(blockDim.x) + threadIdx.x; index < rows * width;
       index += gridDim.x * i64(blockDim.x))
    reinterpret_cast<T *>(row_at(index / width))[index % width] = value;
}

// NaN in every format.
constexpr u32 kNanBits = ~0u;

} // namespace attnkit
