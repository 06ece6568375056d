// The queries' gradient in the split backward pass. Like the forward pass, it holds the queries.
// With kDeltas it gives each row's delta plus its mean weight gradient instead.
#include "hip/dense/gradients.h"
#include "hip/dense/held.h"
#include "hip/matmul.h"

namespace attnkit {

constexpr bool kDeltas = DELTAS;

struct QueriesParams : Backward {
  Tensor<Output> d_q;
  Tensor<float> exact_delta;
};

using Queries = Work<Side::kQueries>;

template <class T> DEVICE Buffer row_terms(const Tensor<T> &terms, const Queries &work) {
  return terms.template rows<1>(work.queries, work.head).window(work.first, kHeld).buffer;
}

DEVICE Vector<float, kBlocks> load_row_terms(const Tensor<const float> &terms,
                                             const Queries &work) {
  const Buffer buffer = row_terms(terms, work);
  Vector<float, kBlocks> result;
  UNROLL for (int block = 0; block < kBlocks; block++) {
    result[block] = buffer.load<float>(held_index(block) * sizeof(float));
  }
  return result;
}

DEVICE void backpropagate(const QueriesParams &p, const Queries &work, LdsPointer lds) {
  const auto q = load_held<kHeadWidth>(p.q.rows<kHeadDim>(work.queries, work.head), work.first);
  const auto d_out =
      load_held<kValueWidth>(p.d_out.rows<kValueDim>(work.queries, work.head), work.first);
  const auto shift = load_row_terms(p.shift, work), delta = load_row_terms(p.delta, work);
  const auto k = p.k.rows<kHeadDim>(work.keys, work.head / p.group);
  const auto v = p.v.rows<kValueDim>(work.keys, work.head / p.group);
  const Scoring scoring(p, work, work.head);

  Product<kBlocks, kHeadWidth> d_q;
  Vector<float, kBlocks> means = 0.0f;
  ValueStream values(lds);
  HeadStream keys(lds + ValueStream::kLdsBytes);
  Walk walk(p, work, work.head);
  Step step = walk.next();
  values.start(tile_at(v, step));
  keys.start(tile_at(k, step));
  for (Step next; walk.goes_on(step); step = next) {
    next = walk.next();
    Scores d = dot_rows(d_out, values.advance(keys, tile_at(v, step), tile_at(v, next)));
    const HeadTile k_tile = keys.advance(values, tile_at(k, step), tile_at(k, next));
    Scores s = dot_rows(q, k_tile);
    differentiate(
        p, scoring, step, s, d, [&](int block, int) { return shift[block]; },
        [&](int block, int) { return kDeltas ? 0.0f : delta[block]; },
        [&](const Scores &terms) {
          for_each_score(
              [&](int block, int part, int entry) { means[block] += terms[block][part][entry]; });
        });
    if constexpr (!kDeltas)
      add_rows(d_q, to_operand<Input>(d), k_tile);
  }
  drain_streams();
  UNROLL for (int block = 0; block < kBlocks; block++) {
    if constexpr (kDeltas) {
      const float exact = delta[block] + line_sum(means[block]);
      row_terms(p.exact_delta, work)
          .store(lane_group() ? Buffer::kOutside : held_index(block) * sizeof(float), exact);
    } else {
      store_held<HeadTile>(p.d_q.rows<kHeadDim>(work.queries, work.head), work.first, block, d_q,
                           p.dot_scale * p.factor());
    }
  }
}

KERNEL(kThreads, WAVES_PER_SIMD) attnkit_backward_queries(const QueriesParams p) {
  SHARED Fragment lds[kStreamBytes / sizeof(Fragment)];
  for_each_work<Side::kQueries>(
      p, [&](const Queries &work) { backpropagate(p, work, LdsPointer(lds)); });
}

} // namespace attnkit
