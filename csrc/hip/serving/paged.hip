// Attention over a paged cache, of keys and values or of MLA's latents: a workgroup holds rows of
// one KV head, and its share of their keys streams past them.
#include "hip/denormals.h"
#include "hip/matmul.h"
#include "hip/serving/pages.h"
#include "hip/serving/scoring.h"

namespace attnkit {

using Queries = Operand<Input, kBlocks, KeyTile::kChannels>;
using Softmax = OnlineSoftmax<Input, kBlocks, kSliceWidth>;

// Channels past kDim are zero.
template <int kDim>
DEVICE void load_part(Fragment *line, const Tokens<const Input> &q, const Work &work, Row row) {
  constexpr u32 kLaneChannels = sizeof(Fragment) / sizeof(Input);
  const Input *first = q.at(work.queries.sequence, work.queries.start + row.token, row.head);
  UNROLL for (int step = 0; step < kWidth<kDim> / kDepth<Input>; step++) {
    const u32 channel = step * kDepth<Input> + lane_group() * kLaneChannels;
    const Input *from = first + lesser(channel, kDim - kLaneChannels);
    line[step] = *reinterpret_cast<const Fragment *>(from) & (channel < kDim ? ~0u : 0u);
  }
}

DEVICE Queries load_queries(const Paged &p, const Work &work) {
  Queries q;
  UNROLL for (int block = 0; block < kBlocks; block++) {
    const Row row = work.row(row_index(block));
    load_part<kFirstDim>(q[block], p.q, work, row);
    if constexpr (kLatent)
      load_part<kSecondDim>(q[block] + kFirstDim / kDepth<Input>, p.q_rope, work, row);
  }
  return q;
}

// Returns whether this wave needs the rows done again with kFloat32. With a mask function, this is
// where a bad page is found, since only the pages that are read count.
template <bool kFloat32>
DEVICE bool attend(const Paged &p, Work &work, Softmax &softmax, LdsPointer lds) {
  VisibleTiles visible(p, work);
  Step step = Hook::kMask ? visible.next() : Step{work.keys.begin};
  if (Hook::kMask && (!step.seen || p.cache.pages == 0)) {
    work.faulty = step.seen && has_bad_page(p, work, lds);
    return false;
  }
  PageStream stream(p.cache, work, visible, step, lds);
  const Queries q = load_queries(p, work);
  RowScoring scoring(p, work);
  // Else the compiler waits for the queries inside the loop, and with them for every prefetch.
  wait_for_global<0>();
  for (; step.first < work.keys.end; step = stream.after(step)) {
    const auto [keys, values] = stream.advance();
    Scores s = gemm_nt<kFloat32>(q, keys, FirstRows(keys));
    scoring.apply(s, step);
    const auto keep_all = [](int, int, Quad x) { return x; };
    Softmax::TileState<kKeys, false> state;
    softmax.begin_tile(state, s, scoring.units(), keep_all);
    softmax.update(state, s, scoring.units(), keep_all);
    const ValueTile own = values.from_channel(first_channel());
    gemm_nn<kFloat32>(softmax.output, state.weights, own, own.read_columns(0, 0));
  }
  wait_for_global<0>(); // for the fetch that ran past the last tile
  if constexpr (Hook::kMask) {
    barrier();
    work.faulty = report_bad_page(p, work, stream.bad_column(), lds);
  }
  softmax.close();
  return needs_float32(q, softmax, scoring.units(), scoring.dot_scale());
}

// Calls `store(channel, values)` for this lane's channels of a row.
template <class Store> DEVICE void for_each_quad(const Quad *sums, float factor, Store store) {
  UNROLL for (int part = 0; part < kSliceWidth / kLines; part++) {
    const auto [values, within] = ValueTile::adjacent(sums, part);
    const u32 channel = first_channel() + within;
    if (kValueDim == ValueTile::kChannels || channel < kValueDim) [[clang::always_inline]]
      store(channel, values * factor);
  }
}

DEVICE void write_results(const Paged &p, const Work &work, const Softmax &softmax, int block) {
  const QueryTile &q = work.queries;
  const PartialResults &parts = p.results.parts;
  const Row row = work.row(pinned(row_index(block)));
  const bool final = work.splits == 1, leads = lane_group() == 0 && first_channel() == 0;
  RowResult result =
      softmax.finish(block, final && q.in_sequence ? p.results.sink(row.head) : -infinity());
  if (work.faulty)
    result = {not_a_number(), not_a_number(), not_a_number()};
  const float factor =
      result.factor *
      (p.v_scale.data && q.in_sequence ? p.v_scale.at(q.sequence, work.kv_head) : 1);
  if (!row.exists)
    return;
  const i64 line = parts.row(p.batch, q, row.token, row.head);
  if (leads && work.split == 0 && parts.may_split(q))
    parts.counts[line] = work.splits;
  if (final) {
    for_each_quad(softmax.output[block], factor, [&](u32 channel, Quad x) {
      p.results.store(q, row.token, row.head, channel, x);
    });
    if (leads)
      p.results.store_lse(q, row.token, row.head, result.lse());
  } else {
    const i64 part = line * parts.splits + work.split;
    for_each_quad(softmax.output[block], factor, [&](u32 channel, Quad x) {
      *reinterpret_cast<Quad *>(parts.outputs + part * kValueDim + channel) = x;
    });
    if (leads)
      parts.stats[part] = {result.max, result.sum};
  }
}

// Returns whether the workgroup has to do its rows again with kFloat32.
template <bool kFloat32> DEVICE bool run(const Paged &p, Work &work, LdsPointer lds) {
  Softmax softmax;
  const bool has_keys = work.keys.begin < work.keys.end && !work.faulty;
  const bool redo = has_keys && attend<kFloat32>(p, work, softmax, lds);
  const Paged &again = reread(p);
  UNROLL for (int block = 0; block < kBlocks; block++) {
    write_results(again, work, softmax, block);
  }
  if constexpr (kFloat32 || !kFlushesDenormals)
    return false;
  barrier();
  return workgroup_any<kWaves>(redo, lds);
}

KERNEL(kThreads, WAVES_PER_SIMD) attnkit_paged(const Paged p) {
  SHARED Fragment lds[kLdsBytes / sizeof(Fragment)];
  Work work(p);
  if (work.is_idle())
    return;
  // Listed slots were checked when they were compacted.
  if (!Hook::kMask && !kListsSlots && work.keys.begin < work.keys.end)
    work.faulty = has_bad_page(p, work, LdsPointer(lds));
  if (unlikely(run<false>(p, work, LdsPointer(lds)))) {
    const Paged &again = reread(p);
    Work same(again);
    run<kFlushesDenormals>(again, same, LdsPointer(lds));
  }
}

} // namespace attnkit
