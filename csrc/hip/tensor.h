// Tensors as kernel arguments.
#pragma once
#include "hip/memory.h"

namespace attnkit {

// Where a sequence's queries, or its keys, lie in the tensors.
struct Span {
  int batch, start, length;
};

// (batch, head, token, channel). Strides are in bytes, and the channels are adjacent.
template <class T> struct Tensor {
  T *data;
  i64 batch_stride, head_stride;
  u32 stride;

  template <int kChannels> DEVICE Rows<T, kChannels> rows(Span span, int head) const {
    const i64 offset = span.batch * batch_stride + head * head_stride + i64(span.start) * stride;
    const u8 *first = reinterpret_cast<const u8 *>(data) + offset;
    return {reinterpret_cast<const T *>(first), stride, span.length};
  }
};

// A number for each sequence and head.
struct Table {
  const float *data;
  i64 sequence_stride, head_stride;

  DEVICE float at(int sequence, int head) const {
    return data[sequence * sequence_stride + head * head_stride];
  }
};

} // namespace attnkit
