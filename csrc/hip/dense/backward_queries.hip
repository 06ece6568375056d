// The queries' gradient in the split backward pass. Like the forward pass, it holds the queries.
//
// With kDeltas it computes no gradient, and refines the row statistics instead. If `exact_delta` is
// given, it gets each row's delta plus the weighted mean of its weights' gradients. If
// `exact_shift` is given, it gets each row's shift less its `lse_remainder`.
#include "hip/dense/gradients.h"
#include "hip/dense/held.h"
#include "hip/matmul.h"

namespace attnkit {

constexpr bool kDeltas = DELTAS;

struct QueriesParams : Backward {
  Tensor<Output> d_q;
  Tensor<float> exact_delta, exact_shift;
  const float *sinks; // may be null
  Captured captured;
};

using Queries = Work<Side::kQueries>;

template <class T> DEVICE Buffer row_stats(const Tensor<T> &stats, const Queries &work) {
  return stats.template rows<1>(work.queries, work.head).window(work.first, kHeld).buffer;
}

// The row statistics from backward_preprocess.hip, for the held queries.
struct HeldRowStats {
  Vector<float, kBlocks> shifts, large_lses, deltas;

  DEVICE HeldRowStats(const Backward &p, const Queries &work) {
    UNROLL for (int block = 0; block < kBlocks; block++) {
      const u32 offset = held_index(block) * sizeof(float);
      shifts[block] = row_stats(p.shift, work).load<float>(offset);
      large_lses[block] = row_stats(p.large_lse, work).load<float>(offset);
      deltas[block] = row_stats(p.delta, work).load<float>(offset);
    }
  }

  DEVICE Quad shift(int block, int) const { return shifts[block]; }
  DEVICE Quad delta(int block, int) const { return kDeltas ? 0.0f : deltas[block]; }
  DEVICE Quad large_lse(int block, int) const { return large_lses[block]; }
  DEVICE bool has_large_lse() const {
    bool any = false;
    UNROLL for (int block = 0; block < kBlocks; block++) { any |= large_lses[block] != 0.0f; }
    return ballot(any);
  }
};

// Each wave looks at all the held queries, so the whole workgroup gets one answer.
DEVICE bool holds_large_lse(const Backward &p, const Queries &work) {
  static_assert(!kDeltas || kHeld == kWaveSize);
  const u32 offset = thread_index() % kWaveSize * sizeof(float);
  return ballot(row_stats(p.large_lse, work).load<float>(offset) != 0.0f);
}

template <bool kFloat32>
DEVICE void backpropagate(const QueriesParams &p, const Queries &work, LdsPointer lds) {
  if (kDeltas && !p.exact_delta.data && !holds_large_lse(p, work))
    return;
  const auto q = load_held<kHeadWidth>(p.q.rows<kHeadDim>(work.queries, work.head), work.first);
  const auto d_out =
      load_held<kValueWidth>(p.d_out.rows<kValueDim>(work.queries, work.head), work.first);
  const HeldRowStats stats(p, work);
  const auto k = p.k.rows<kHeadDim>(work.keys, work.head / p.group);
  const auto v = p.v.rows<kValueDim>(work.keys, work.head / p.group);
  const Scoring scoring(p, work, work.head);

  Product<kBlocks, kHeadWidth> d_q;
  Vector<float, kBlocks> means = 0.0f, totals = 0.0f;
  ValueStream values(lds);
  HeadStream keys(lds + ValueStream::kLdsBytes);
  TileIterator tiles(p, work, work.head);
  Step step = tiles.next();
  values.start(tile_at(v, step));
  keep_order();
  keys.start(tile_at(k, step));
  for (Step next; tiles.is_valid(step); step = next) {
    next = tiles.next();
    const ValueTile v_tile = values.arrive(keys, tile_at(v, step));
    const Scores d =
        gemm_nt<kFloat32>(d_out, v_tile, FirstRows(v_tile), [&](Stage stage, const Scores &) {
          if (stage.index == 0)
            values.start(tile_at(v, next));
        });
    const HeadTile k_tile = keys.arrive(values, tile_at(k, step));
    const Scores dots =
        gemm_nt<kFloat32>(q, k_tile, FirstRows(k_tile), [&](Stage stage, const Scores &) {
          if (stage.index == 0)
            keys.start(tile_at(k, next));
        });
    Derivative derivative(p, scoring, stats, step, dots);
    Operand<Input, kBlocks, kStreamed> d_dots;
    for_each_quad([&](int block, int part) {
      derivative.exponentiate(block, part);
      const Quad x = derivative.of_scores(block, part, d[block][part]);
      const Quad weights = derivative.weights(block, part);
      means[block] += x[0] + x[1] + x[2] + x[3];
      totals[block] += weights[0] + weights[1] + weights[2] + weights[3];
      set_operand<Input>(d_dots[block], part, derivative.of_dots(block, part, x));
    });
    if constexpr (!kDeltas)
      gemm_nn<kFloat32>(d_q, d_dots, k_tile, k_tile.read_columns(0, 0));
  }
  drain_streams();
  UNROLL for (int block = 0; block < kBlocks; block++) {
    if constexpr (kDeltas) {
      const float mean = line_sum(means[block]), total = line_sum(totals[block]);
      const float lse = stats.large_lses[block], sink = p.sinks ? p.sinks[work.head] : -infinity();
      const u32 offset = lane_group() ? Buffer::kOutside : held_index(block) * sizeof(float);
      if (p.exact_delta.data)
        row_stats(p.exact_delta, work).store(offset, stats.deltas[block] + (lse ? 0.0f : mean));
      if (p.exact_shift.data)
        row_stats(p.exact_shift, work)
            .store(lse ? offset : Buffer::kOutside, -lse_remainder(total, lse, sink));
    } else {
      store_held<HeadTile>(p.d_q.rows<kHeadDim>(work.queries, work.head), work.first, block, d_q,
                           work.unless_faulty(p.dot_scale * p.factor()));
    }
  }
}

KERNEL(kThreads, WAVES_PER_SIMD) attnkit_backward_queries(const QueriesParams p) {
  SHARED Fragment lds[kStreamBytes / sizeof(Fragment)];
  p.with_precision([&](auto exact) {
    for_each_work<Side::kQueries>(
        p, [&](const Queries &work) { backpropagate<bool(exact)>(p, work, LdsPointer(lds)); });
  });
}

} // namespace attnkit
