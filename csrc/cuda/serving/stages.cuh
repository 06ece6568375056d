// What the loading warps and both kinds of consumer share: the ring of key tiles, and the results.
#pragma once
#include "cuda/serving/row_scores.cuh"
#include "cuda/serving/storage.cuh"
#include "cuda/tile_softmax.cuh"

namespace attnkit {

using Element = Config::Element; // of the matmuls
constexpr int kKeys = Config::kKeys, kStages = Config::kStages;

struct Arguments {
  const Batch &batch;
  const Sources &sources;
  const Options &options;
  const Schedule &schedule;
  const Results &results;
  const Captured &captured;
};

struct Ring {
  KeyTile k[kStages];
  ValueTile v[kStages];
};

// A faulty sequence has a sink of NaN, which spoils its output and LSE.
DEVICE float sink_of(const Arguments &in, const Work &work, int line) {
  if (work.faulty)
    return __uint_as_float(~0u);
  return in.options.sinks && work.leads ? in.options.sinks[Line(work.lines, line).head]
                                        : -infinity();
}

// The first channel of the thread's pair of slots. kFours gives it four neighbours in every 16.
template <bool kFours> DEVICE int pair_channel(int pair) {
  return kFours ? pair / 2 * 16 + pair % 2 * 2 + 2 * thread_column() : pair * 8 + thread_column();
}

// Writes one of the thread's lines, from `first_channel` on: to the output, or to a piece's slot.
template <bool kFours, int kColumns>
DEVICE void store_line(const Arguments &in, const Work &work, int line, int first_channel,
                       Accumulator<kColumns> &out, int half, RowResult result) {
  const Results &results = in.results;
  const Lines &lines = work.lines;
  const int width = line < lines.count ? Config::kValueDim - first_channel : 0;
  const bool writes_lse = width > 0 && first_channel + thread_column() == 0;
  const float factor =
      result.factor *
      (Config::kScales ? in.options.scales.v.at(lines.sequence, lines.kv_head) : 1.0f);
  const auto for_each_pair = [&](auto write) {
    FOR_UNROLLED (pair, kColumns / 8)
      if (pair_channel<kFours>(pair) < width)
        write(pair_channel<kFours>(pair),
              float2{out.at(half, 2 * pair) * factor, out.at(half, 2 * pair + 1) * factor});
  };
  if (uniform(work.slot) >= 0) {
    const i64 at = i64(work.slot) * results.piece_rows + line;
    float *row = results.piece_outs + at * Config::kValueDim + first_channel;
    for_each_pair([&](int channel, float2 x) { *reinterpret_cast<float2 *>(row + channel) = x; });
    if (writes_lse)
      results.piece_weights[at] = {result.max, result.sum};
    return;
  }
  const Line own(lines, line);
  u16 *row = own.out(results) + first_channel;
  if constexpr (kFours || !Config::kAligned)
    for_each_pair([&](int channel, float2 x) {
      *reinterpret_cast<u32 *>(row + channel) = Config::Output::pack(x.x, x.y);
    });
  else
    store_row<Config::Output>(out, half, factor, row, width);
  if (writes_lse && results.lse)
    own.lse(results, in.batch) = result.lse();
}

} // namespace attnkit
