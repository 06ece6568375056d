// The factors that turn stored FP8 numbers into real ones.
#pragma once
#include "common/platform.h"

namespace attnkit {

// A (sequence, head) tensor.
struct HeadTable {
  const float *data;
  i64 batch_stride, head_stride;

  DEVICE float at(int sequence, int head) const {
    return data[sequence * batch_stride + head * head_stride];
  }
};

struct HeadScales {
  HeadTable q, k, v;

  DEVICE float of_dots(int sequence, int kv_head) const {
    return q.at(sequence, kv_head) * k.at(sequence, kv_head);
  }
};

} // namespace attnkit
