// The gradients of the keys and values: a workgroup holds them, and the queries of all their heads
// stream past. The fused form also adds to the queries' gradient, with atomics.
#include "hip/dense/captured_gradients.h"
#include "hip/dense/fused_queries.h"
#include "hip/dense/gradients.h"
#include "hip/dense/held.h"

namespace attnkit {

constexpr bool kFused = FUSED, kMaskGrad = MASK_GRAD;

// Where the sums would not fit in registers, workgroups along z each take a slice of the channels.
constexpr int kSlices = SLICES;
constexpr int kHeadSlice = kHeadWidth / kSlices, kValueSlice = kValueWidth / kSlices;
DEVICE u32 slice_index() { return kSlices > 1 ? __builtin_amdgcn_workgroup_id_z() : 0; }

// Scales the weights up on a chip that flushes denormals. With many keys, every float16 weight
// would otherwise be one.
constexpr float kWeightScale = kFlushes<Input> ? 1 << 12 : 1;

using Fused = FusedQueries<kHeadSlice>;
// Where LDS is full, the scores' gradient takes the tiles' place once they have been read.
constexpr bool kOverlay = kFused && kStreamBytes + Fused::kLdsBytes > kChipLdsBytes;
constexpr int kLdsBytes = kStreamBytes + (kFused && !kOverlay ? Fused::kLdsBytes : 0);
static_assert(!kOverlay || kLoadPath != LoadPath::kDirect);

struct KeysParams : Backward {
  // A KV head's query heads may be divided among this many copies of it, which `kv_heads`, d_k and
  // d_v count separately. backward_postprocess.hip adds them up.
  u32 copies;
  Tensor<Output> d_k, d_v;
  Tensor<float> d_q_sums; // zeroed, and still to be multiplied by `dot_scale` and `factor()`
  Strided<float> d_mask;  // zeroed
  Captured captured;      // with its gradients zeroed
};

using Keys = Work<Side::kKeys>;

struct Held {
  Operand<Input, kBlocks, kHeadWidth> k;
  Operand<Input, kBlocks, kValueWidth> v;
  Fused fused;
  Product<kBlocks, kHeadSlice> d_k;
  Product<kBlocks, kValueSlice> d_v;
};

// The row statistics from backward_preprocess.hip, for the queries of the current step.
class StreamedRowStats {
  static constexpr int kParts = kStreamed / kLines;

public:
  static constexpr int kLoads = 2 * kParts + 1;

  DEVICE StreamedRowStats(const Backward &p, const Keys &work, int head)
      : shifts_(p.shift.rows<1>(work.queries, head).whole()),
        large_lses_(p.large_lse.rows<1>(work.queries, head).whole()),
        deltas_(p.delta.rows<1>(work.queries, head).whole()) {}

  DEVICE void load(Step step) {
    first_ = step.first;
    own_large_lse_ = large_lses_.load<float>((first_ + lane_index() % kStreamed) * sizeof(float));
    UNROLL for (int part = 0; part < kParts; part++) {
      shift_[part] = load(shifts_, part);
      delta_[part] = load(deltas_, part);
    }
  }

  DEVICE Quad shift(int, int part) const { return shift_[part]; }
  DEVICE Quad delta(int, int part) const { return delta_[part]; }
  DEVICE bool has_large_lse() const { return ballot(own_large_lse_ != 0.0f); }
  DEVICE Quad large_lse(int, int part) const { return load(large_lses_, part); }

private:
  DEVICE Quad load(Buffer stats, int part) const {
    return stats.load<Quad>((first_ + streamed_index(0, 0)) * 4 + kLines * 4 * part);
  }

  Buffer shifts_, large_lses_, deltas_;
  u32 first_;
  Quad shift_[kParts], delta_[kParts];
  float own_large_lse_; // of a row for each lane
};

DEVICE void add_mask_gradient(const KeysParams &p, const Keys &work, int head, Step step,
                              const Scores &d, float factor) {
  const int first_key = work.first + held_index(0, pinned(thread_index()));
  const int first_row = step.first + streamed_index(0, 0, pinned(thread_index()));
  float *corner =
      p.d_mask.slice(work.sequence, head) + first_row * p.d_mask.row + first_key * p.d_mask.key;
  for_each_score([&](int block, int part, int entry) {
    const int key = kLines * block, row = kLines * part + entry;
    if (first_key + key < work.keys.length && first_row + row < work.queries.length)
      atomic_add(corner + row * p.d_mask.row + key * p.d_mask.key, d[block][part][entry] * factor);
  });
}

template <bool kFloat32>
DEVICE void visit_head(const KeysParams &p, const Keys &work, int head, Held &held,
                       LdsPointer lds) {
  const auto q = p.q.rows<kHeadDim>(work.queries, head);
  const auto d_out = p.d_out.rows<kValueDim>(work.queries, head);
  const Scoring scoring(p, work, head);
  // Whether the barrier before the dQ product is placed inside the dK product. That barrier also
  // lets the streamed tiles be overwritten, so dK must have finished its LDS reads by then.
  constexpr bool kSharesEarly = kFused && !kOverlay && !kFloat32;
  const float mask_factor = kMaskGrad ? scoring.mask_scale() * p.factor() : 0.0f;

  StreamPair<HeadStream, ValueStream> streams(lds);
  const auto d_q_sums = p.d_q_sums.rows<kHeadDim>(work.queries, head);
  Fused::Pending d_q;
  CapturedGradients d_captured(Hook::kGradients ? p.factor() : 0.0f);
  StreamedRowStats stats(p, work, head);
  TileIterator tiles(p, work, head);
  Step step = tiles.next();
  streams.start(tile_at(q, step), tile_at(d_out, step));
  stats.load(step);
  // The loop's wait allows for the previous step's atomics. The first step has none, so wait for
  // everything here.
  wait_for_global<0>();
  for (Step next; tiles.is_valid(step); step = next) {
    next = tiles.next();
    if (kLoadPath != LoadPath::kDirect && (!kFused || kOverlay))
      barrier();
    const auto [q_tile, d_out_tile] =
        streams.land<(kFused ? Fused::kAtomics : 0) + StreamedRowStats::kLoads>(
            tile_at(q, step), tile_at(d_out, step));
    barrier();

    // The schedule, as the work that is interleaved with each product's MFMAs. Q K^T: the next
    // tiles' loads, then the previous step's atomics. dO V^T: the weights. dV: the scores'
    // gradients. dK: the next step's row statistics. Each product also starts the next one's LDS
    // reads.
    FirstRows<ValueTile> first_rows;
    const Scores dots =
        gemm_nt<kFloat32>(held.k, q_tile, FirstRows(q_tile), [&](Stage stage, const Scores &) {
          const int loading = ceil_div(stage.count, 2);
          streams.start(tile_at(q, next), tile_at(d_out, next), {stage.index, loading});
          if constexpr (kFused)
            held.fused.add_to(d_q_sums, d_q,
                              {stage.index - loading, greater(stage.count - loading, 1)});
          if (stage.is_last_but_one())
            first_rows = FirstRows(d_out_tile);
        });
    Derivative derivative(p, scoring, stats, step, dots);
    const auto d_out_slice = d_out_tile.from_channel(slice_index() * kValueSlice);
    const auto q_slice = q_tile.from_channel(slice_index() * kHeadSlice);
    Operand<Input, kBlocks, kStreamed> weights, d_dots;
    ValueTile::Columns first_d_out;
    HeadTile::Columns first_q;
    Fused::Columns first_d_dots;
    Scores d = gemm_nt<kFloat32>(held.v, d_out_tile, first_rows, [&](Stage stage, const Scores &) {
      for_each_quad(stage, [&](int block, int part) {
        set_operand<Input>(weights[block], part,
                           derivative.exponentiate(block, part) * kWeightScale);
      });
      if (stage.is_last_but_one())
        first_d_out = d_out_slice.read_columns(0, 0);
    });
    gemm_nn<kFloat32>(held.d_v, weights, d_out_slice, first_d_out, [&](Stage stage) {
      stage.share(2 * kBlocks * kStreamed / kLines, [&](int i) {
        const int block = i / 2 % kBlocks, part = i / 2 / kBlocks;
        Quad &x = d[block][part];
        if (i % 2 == 0)
          x = derivative.of_scores(block, part, x);
        else
          set_operand<Input>(d_dots[block], part, derivative.of_dots(block, part, x));
      });
      if (stage.is_last_but_one())
        first_q = q_slice.read_columns(0, 0);
    });
    if (kMaskGrad && slice_index() == 0)
      add_mask_gradient(p, work, head, step, d, mask_factor);
    if (Hook::kGradients && slice_index() == 0)
      derivative.of_captured(d, [&](auto... term) { d_captured.add(term...); });
    gemm_nn<kFloat32>(held.d_k, d_dots, q_slice, first_q, [&](Stage stage) {
      if (stage.index == stage.count / 2)
        stats.load(next.here());
      if (kSharesEarly && stage.index == 0)
        held.fused.share(d_dots);
      if (kSharesEarly && stage.is_last_but_one()) {
        barrier();
        first_d_dots = held.fused.read_first();
      }
    });
    if constexpr (kFused && !kSharesEarly) {
      barrier();
      held.fused.share(d_dots);
      barrier();
      first_d_dots = held.fused.read_first();
    }
    if constexpr (kFused)
      d_q = held.fused.multiply<kFloat32>(step, first_d_dots);
  }
  if constexpr (kFused)
    held.fused.add_to(d_q_sums, d_q);
  d_captured.finish();
  drain_streams();
}

template <bool kFloat32>
DEVICE void backpropagate(const KeysParams &p, const Keys &work, LdsPointer lds) {
  const auto k = p.k.rows<kHeadDim>(work.keys, work.head / p.copies);
  const auto v = p.v.rows<kValueDim>(work.keys, work.head / p.copies);
  Held held{load_held<kHeadWidth>(k, work.first), load_held<kValueWidth>(v, work.first),
            Fused(lds + (kOverlay ? 0 : kStreamBytes), slice_index() * kHeadSlice)};
  if constexpr (kFused)
    held.fused.load_keys(k, work.first);
  for (u32 head = work.head * p.group; head < (work.head + 1) * p.group; head++)
    visit_head<kFloat32>(p, work, head, held, lds);
  UNROLL for (int block = 0; block < kBlocks; block++) {
    store_held<HeadTile>(p.d_k.rows<kHeadDim>(work.keys, work.head), work.first, block, held.d_k,
                         work.unless_faulty(p.dot_scale * p.factor()), slice_index() * kHeadSlice);
    store_held<ValueTile>(p.d_v.rows<kValueDim>(work.keys, work.head), work.first, block, held.d_v,
                          work.unless_faulty(p.keep_factor * p.factor() / kWeightScale),
                          slice_index() * kValueSlice);
  }
}

KERNEL(kThreads, WAVES_PER_SIMD) attnkit_backward_keys(const KeysParams p) {
  SHARED Fragment lds[kLdsBytes / sizeof(Fragment)];
  p.with_precision([&](auto exact) {
    for_each_work<Side::kKeys>(
        p, [&](const Keys &work) { backpropagate<bool(exact)>(p, work, LdsPointer(lds)); });
  });
}

} // namespace attnkit
