// The forward pass: a workgroup holds queries, and the keys and values stream past them.
#include "hip/batch.h"
#include "hip/denormals.h"
#include "hip/dense/held.h"
#include "hip/dense/scoring.h"
#include "hip/matmul.h"

namespace attnkit {

constexpr bool kScales = SCALES, kSkip = SKIP;

struct ForwardParams : Attention {
  Tensor<Output> out;
  Tensor<float> lse;    // may be null, as may the sinks
  PartialResults parts; // take the results if workgroups along z share out the keys
  const float *sinks;
  Table q_scale, k_scale, v_scale;
  float skip_log2;
  Captured captured;
};

constexpr bool kPlain = Scoring<Side::kQueries>::kPlain;
// Whether the first weights are computed during Q K^T, against the old maxima. That needs the
// second buffers in LDS and some registers. The work is wasted whenever a maximum moves, which is
// often with FP8.
constexpr bool kEarly = kPlain && sizeof(Input) == 2 && !kSkip && kLoadPath == LoadPath::kDirect;

using Queries = Work<Side::kQueries>;
using Softmax = OnlineSoftmax<Input, kBlocks, kValueWidth>;

DEVICE u32 split_index() { return __builtin_amdgcn_workgroup_id_z(); }

DEVICE void write_part(const ForwardParams &p, const Queries &work, int block,
                       const Softmax &softmax, RowResult row) {
  const int token = work.first + held_index(0, pinned(thread_index())) + kLines * block;
  if (token >= work.queries.length)
    return;
  const i64 line =
      (i64(work.queries.batch) * p.parts.max_queries + work.queries.start + token) * p.heads +
      work.head;
  const i64 part = line * p.parts.splits + split_index();
  UNROLL for (int i = 0; i < kValueWidth / kLines; i++) {
    const auto [values, channel] = ValueTile::adjacent(softmax.output[block], i);
    if (kValueDim == kValueWidth || channel < kValueDim)
      *reinterpret_cast<Quad *>(p.parts.outputs + part * kValueDim + channel) = values * row.factor;
  }
  if (lane_group() == 0)
    p.parts.stats[part] = {row.max, work.unless_faulty(row.sum)};
}

DEVICE void write_results(const ForwardParams &p, const Queries &work, const Softmax &softmax) {
  const float sink =
      p.sinks && work.in_sequence && split_index() == 0 ? p.sinks[work.head] : -infinity();
  float factor = work.unless_faulty(kDropout ? p.keep_factor : 1.0f);
  if constexpr (kScales)
    factor *= p.v_scale.at(work.sequence, work.head / p.group);
  const auto out = p.out.rows<kValueDim>(work.queries, work.head);
  const auto lse = p.lse.rows<1>(work.queries, work.head).window(work.first, kHeld);
  UNROLL for (int block = 0; block < kBlocks; block++) {
    const RowResult row = softmax.finish(block, sink);
    if (p.parts.splits > 1) {
      write_part(p, work, block, softmax, {row.factor * factor, row.max, row.sum});
      continue;
    }
    store_held<ValueTile>(out, work.first, block, softmax.output, row.factor * factor);
    if (p.lse.data && lane_group() == 0)
      lse.buffer.store(held_index(block, pinned(thread_index())) * lse.stride,
                       work.unless_faulty(row.lse()));
  }
}

// Returns whether the workgroup has to do its rows again with kFloat32.
template <bool kFloat32>
DEVICE bool attend(const ForwardParams &p, const Queries &work, LdsPointer lds) {
  const int kv_head = work.head / p.group;
  const auto q = load_held<kHeadWidth>(p.q.rows<kHeadDim>(work.queries, work.head), work.first);
  const auto k = p.k.rows<kHeadDim>(work.keys, kv_head);
  const auto v = p.v.rows<kValueDim>(work.keys, kv_head);
  const float dot_factor =
      kScales ? p.q_scale.at(work.sequence, kv_head) * p.k_scale.at(work.sequence, kv_head) : 1.0f;
  const Scoring scoring(p, work, work.head, dot_factor);
  const float skip_margin = p.skip_log2 - fast_log2(work.keys.length);

  Softmax softmax;
  HeadStream keys(lds);
  ValueStream values(lds + HeadStream::kLdsBytes);
  TileIterator tiles(p, work, work.head, split_index(), p.parts.splits);
  Step step = tiles.next();
  keys.start(tile_at(k, step));
  keep_order();
  values.start(tile_at(v, step));
  for (Step next; tiles.is_valid(step); step = next) {
    next = tiles.next();
    const auto drop = [&](int block, int part, Quad x) {
      return scoring.drop(step, block, part, x);
    };
    // The schedule, as the work that is interleaved with each product's MFMAs. Q K^T: the next
    // keys' loads, and the search for each row's maximum. P V: the remaining weights, and the next
    // values' loads.
    Softmax::TileState<kStreamed, kEarly> state;
    ValueTile v_tile(lds);
    ValueTile::Columns first_values;
    const HeadTile k_tile = keys.arrive(values, tile_at(k, step));
    Scores s =
        gemm_nt<kFloat32>(q, k_tile, FirstRows(k_tile), [&](Stage stage, const Scores &dots) {
          // `values.arrive` counts on all of these loads having started.
          const int loading = kEarly ? clamp(stage.count - 1, 1, 2) : lesser(stage.count, 2);
          keys.start(tile_at(k, next), {stage.index, loading});
          if constexpr (kPlain)
            softmax.begin_tile(state, dots, scoring.units(), drop, stage);
          if (kEarly && stage.is_last_but_one())
            v_tile = values.arrive(keys, tile_at(v, step));
          if (kEarly && stage.is_last())
            first_values = v_tile.read_columns(0, 0);
        });
    if (!kPlain || unlikely(scoring.hides_pairs(step))) {
      scoring.cap(s);
      scoring.bias_and_hide(s, step);
      softmax.begin_tile(state, s, scoring.units(), drop);
    }
    if constexpr (!kEarly)
      v_tile = values.arrive(keys, tile_at(v, step));
    if constexpr (kSkip) {
      values.start(tile_at(v, next));
      keep_order();
      if (softmax.all_below(s, state.lane_max, scoring.units(), skip_margin))
        continue;
    }
    softmax.update(state, s, scoring.units(), drop);
    if constexpr (!kEarly)
      first_values = v_tile.read_columns(0, 0);
    gemm_nn<kFloat32>(softmax.output, state.weights, v_tile, first_values, [&](Stage stage) {
      softmax.exponentiate_rest(state, s, scoring.units(), drop, stage);
      // With early weights, only the second half of P V has time to spare.
      const int first = kEarly ? lesser(stage.count / 2 + 1, stage.count - 1) : 0;
      if (stage.index == first)
        next = next.here();
      if (!kSkip)
        values.start(tile_at(v, next), {stage.index - first, kEarly ? stage.count - first : 1});
      if (kEarly && stage.is_last_but_one())
        next = tiles.with_edge_here(next);
    });
  }
  drain_streams();
  softmax.close();
  const bool redo = !kFloat32 && needs_float32(q, softmax, scoring.units(),
                                               p.dot_scale * scoring.largest_slope());
  write_results(reread(p), work, softmax);
  return kFlushesDenormals && !kFloat32 && workgroup_any<kWaves>(redo, lds);
}

KERNEL(kThreads, WAVES_PER_SIMD) attnkit_forward(const ForwardParams p) {
  SHARED Fragment lds[kStreamBytes / sizeof(Fragment)];
  for_each_work<Side::kQueries>(p, [&](const Queries &work) {
    if (unlikely(attend<false>(p, work, LdsPointer(lds))))
      attend<kFlushesDenormals>(reread(p), work, LdsPointer(lds));
  });
}

} // namespace attnkit
