// What a block of any paged kernel does round its main loop.
#pragma once
#include "cuda/bad_offsets.cuh"
#include "cuda/serving/schedules.cuh"
#include "cuda/serving/shown_steps.cuh"
#include "cuda/serving/stages.cuh"

namespace attnkit {

using BlockSchedule = Select<Config::kStreamK, StreamSchedule, TileSchedule>;

// Moves a consumer's `key` past the steps that a mask function hid before this one. Returns
// whether the function may hide some pairs of this one.
DEVICE bool skip_hidden_steps(StepInfo info, int &key, int &steps_left) {
  key += (steps_left - info.steps_left) * kKeys;
  steps_left = uniform(info.steps_left);
  return uniform(info.mixed);
}

// The whole block calls this. The grid fills in the rows past the last offset, which see no key.
// With bad offsets it makes all rows NaN instead, leaves nothing to merge, and returns false.
DEVICE bool fill_padding(const Batch &batch, const Results &results) {
  const int last = batch.q_offsets[batch.size];
  const bool bad = __syncthreads_or(finds_bad_offset(batch.q_offsets, batch.size, batch.tokens,
                                                     batch.faults, Entry::kCuSeqlensQ));
  const int first = bad ? 0 : last, heads = batch.kv_heads * Config::kGroup;
  const i64 rows = i64(heads) * (batch.tokens - first);
  const u32 bits = bad ? kNanBits : 0;
  const auto out_row = [&](i64 row) {
    return results.out + (first + row / heads) * results.token_stride +
           row % heads * results.head_stride;
  };
  if constexpr (Config::kAligned)
    fill_rows(rows, Config::kValueDim / 8, uint4{bits, bits, bits, bits}, out_row);
  else
    fill_rows(rows, Config::kValueDim / 2, bits, out_row);
  if (results.lse)
    fill_rows(rows, 1, bad ? __uint_as_float(kNanBits) : -infinity(), [&](i64 row) {
      return results.lse + row % heads * batch.tokens + first + row / heads;
    });
  if (bad)
    fill_rows(results.task_count, 1, 0,
              [&](i64 task) { return &results.merge_tasks[task].pieces; });
  return !bad;
}

} // namespace attnkit
