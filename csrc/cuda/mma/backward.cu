// The passes of backward_tile.cuh on mma.sync.
//
// With two stages a step has one barrier: the next step's tiles load during this one, and the fused
// dQ runs a step behind. With one stage it has two, and only that dQ runs beside the loads.
//
// A warp that sums both dK and dV has registers for few keys, and so reads Q and dO from shared
// memory too often. With kWarpPairs two warps share twice as many keys: one computes S, P and dV,
// and hands P to the other, which computes dP, dS and dK.
#include "cuda/backward_tile.cuh"
#include "cuda/mma/query_gradient.cuh"

namespace attnkit {

using OwnHead = OwnRows<Config::kHeadDim, Config::kHeadWidth, false>;
using OwnValue = OwnRows<Config::kValueDim, Config::kValueWidth, Config::kHoldsRows>;
using HeadTile = SharedTile<kStreamed, Config::kHeadDim>;
using ValueTile = SharedTile<kStreamed, Config::kValueDim>;
using StreamedRowTerms = RowPair[kStreamed / 2];

// What only some passes need follows it, and then the Work.
struct Shared {
  static constexpr int kOwnValueBytes = Config::kScoreGradient * OwnValue::kSharedBytes;
  static constexpr int kScoreBytes =
      (Config::kFused || Config::kWarpPairs) * sizeof(ScoreGradientTile);
  static constexpr int kRowBytes = Config::kOwnsKeys * kStages * sizeof(StreamedRowTerms);

  DEVICE u8 *own_value() { return reinterpret_cast<u8 *>(this + 1); }
  DEVICE auto &d_scores() {
    return *reinterpret_cast<ScoreGradientTile *>(own_value() + kOwnValueBytes);
  }
  DEVICE auto *rows() {
    return reinterpret_cast<StreamedRowTerms *>(own_value() + kOwnValueBytes + kScoreBytes);
  }

  OwnHead::Tile own_head;
  HeadTile head[kStages];
  ValueTile value[kStages];
};
static_assert(sizeof(Shared) + Shared::kOwnValueBytes + Shared::kScoreBytes + Shared::kRowBytes +
                  sizeof(Work) <=
              Config::kSharedBytes);

// The copies that fill a stage.
class StageCopy {
public:
  DEVICE StageCopy(const Arguments &arguments, Shared &shared, const Work &work, int kv_head)
      : in_(arguments), shared_(shared), work_(work), kv_head_(kv_head) {}

  DEVICE void start(u32 stage, const Step &step) {
    constexpr bool kKeys = !Config::kOwnsKeys;
    const int head = kKeys ? kv_head_ : step.head;
    stage_ = stage;
    head_.start(shared_.head[stage], rows_of<kKeys>(in_.streamed_head, work_, head), step.first);
    value_.start(shared_.value[stage], rows_of<kKeys>(in_.streamed_value, work_, head), step.first);
    const u64 row = work_.scratch_row(in_.shape, in_.scratch, head) + step.first;
    const RowPair *pairs = in_.scratch.pairs + row / 2;
    if (copies_row_terms())
      rows_.start(row_terms(), pairs + threadIdx.x, StepWalk::is_real(step));
  }
  DEVICE void finish() const {
    head_.finish(), value_.finish();
    if (copies_row_terms())
      rows_.finish(row_terms());
    wait_for_copies();
  }

private:
  DEVICE static bool copies_row_terms() { return Config::kOwnsKeys && threadIdx.x < kStreamed / 2; }
  DEVICE u32 row_terms() const { return shared_address(&shared_.rows()[stage_][threadIdx.x]); }

  const Arguments &in_;
  Shared &shared_;
  const Work &work_;
  const int kv_head_;
  u32 stage_;
  TileCopy<HeadTile, Config::kHeadWidth> head_;
  TileCopy<ValueTile, Config::kValueWidth> value_;
  UnitCopy rows_;
};

constexpr int kBlockBarrier = 1, kFirstPairBarrier = 2;

enum class Role { kAlone, kValueSide, kKeySide };
static_assert(!Config::kWarpPairs ||
              !(Config::kSoftcap || Hook::kHasSlope || Config::kExtraGradients));

template <Role kRole> class Block {
  static constexpr bool kSumsHeads =
      Config::kScoreGradient && !kSumsRows && kRole != Role::kValueSide;
  static constexpr bool kSumsValues = Config::kValueGradient && kRole != Role::kKeySide;

public:
  DEVICE Block(const Arguments &arguments, Shared &shared, const Work &work, u32 warp)
      : in_(arguments), shared_(shared), work_(work), warp_(warp), own_head_(&shared.own_head),
        own_value_(shared.own_value()),
        tiles_(per_tile([&](int i) { return BackwardTile(arguments, group_of(i)); })) {}

  DEVICE void run() {
    FOR_UNROLLED (i, kTiles)
      tiles_[i].clear();
    const auto [first_head, end_head] = work_.query_heads(in_.shape, in_.schedule);
    StepWalk walk(work_, in_.mask_tiles, first_head, end_head);
    const Step first = walk.next();
    if (walk.is_real(first)) {
      accumulate(walk, first);
      FOR_UNROLLED (i, kTiles)
        tiles_[i].store_row_sums(work_);
    }
    FOR_UNROLLED (i, kTiles)
      tiles_[i].template store_gradients<kSumsHeads, kSumsValues>(work_);
  }

private:
  DEVICE void accumulate(StepWalk &walk, Step step) {
    const int kv_head = u32(step.head) / in_.shape.group;
    load_own(Config::kOwnsKeys ? kv_head : work_.head);
    StageCopy copy(in_, shared_, work_, kv_head);
    if constexpr (kStages == 2)
      copy.start(0, step);
    // With two stages, every second warp of a scheduler leaves dQ to the end of its step. Then one
    // multiplies while the other works out its weights.
    const bool adds_late =
        kStages == 2 && (kRole == Role::kAlone ? kThreads > kGroupThreads && warp_ >= 4
                                               : kRole == Role::kValueSide);
    Step previous{-1};
#pragma unroll 1
    for (u32 stage = 0;; stage ^= kStages - 1) {
      const u32 other = stage ^ (kStages - 1);
      const Step next = walk.next();
      if constexpr (kStages == 2)
        copy.finish();
      wait_for_block();
      copy.start(other, kStages == 2 ? next : step);
      if (!adds_late || !walk.is_real(step))
        finish_query_gradient(other, previous);
      if (!walk.is_real(step))
        return wait_for_copies();
      if constexpr (kStages == 1)
        copy.finish(), wait_for_block();
      compute(stage, step);
      if (adds_late)
        finish_query_gradient(other, previous);
      previous = step, step = next;
    }
  }

  // The two roles reach this from different places, which `__syncthreads` and its barrier 0 forbid.
  DEVICE static void wait_for_block() { named_barrier_wait(kBlockBarrier, kThreads); }

  DEVICE void load_own(int head) {
    own_head_.load(rows_of<Config::kOwnsKeys>(in_.own_head, work_, head), work_.first);
    if constexpr (Config::kScoreGradient)
      own_value_.load(rows_of<Config::kOwnsKeys>(in_.own_value, work_, head), work_.first);
    if constexpr (!Config::kOwnsKeys)
      FOR_UNROLLED (i, kTiles)
        tiles_[i].load_own_row_terms(work_);
  }

  DEVICE void compute(u32 stage, Step step) {
    const HeadTile &head = shared_.head[stage];
    const ValueTile &value = shared_.value[stage];
    write_step(step, step, work_, in_.scoring);
    auto scoring = per_tile([&](int i) {
      return TileScores(in_.scoring, in_.mask, in_.mask_tiles, in_.captured, work_, step,
                        group_of(i));
    });
    const auto lse = [&] { return tiles_[0].first_lse(work_, step.head); };
    PerTile<ScoreTile> scores, d_scores;
    PerTile<StepTerms> terms;
    auto large = per_tile([&](int i) { return tiles_[i].read_row_terms(shared_.rows()[stage]); });

    if constexpr (kRole != Role::kKeySide) {
      own_head_.dot(head, scores);
      FOR_UNROLLED (i, kTiles)
        tiles_[i].weigh(scoring[i], large[i], lse, scores[i], terms[i]);
    }
    if constexpr (Config::kScoreGradient && kRole != Role::kValueSide)
      own_value_.dot(value, d_scores);
    const int pair_barrier = kFirstPairBarrier + warp_ % 4;
    if constexpr (kRole == Role::kKeySide)
      named_barrier_wait(pair_barrier, 64);
    FOR_UNROLLED (i, kTiles) {
      if constexpr (kRole == Role::kAlone) {
        tiles_[i].differentiate(scoring[i], large[i], lse, scores[i], d_scores[i], terms[i]);
      } else if constexpr (kRole == Role::kValueSide) {
        terms[i].weights.round_from(scores[i]);
        publish(shared_.d_scores(), stage, i, terms[i].weights);
        scoring[i].drop(terms[i].weights);
      } else {
        receive(shared_.d_scores(), stage, i, terms[i].weights);
        tiles_[i].differentiate_by_weights(scoring[i], d_scores[i], terms[i]);
      }
      if constexpr (Config::kFused && kSumsHeads)
        publish(shared_.d_scores(), stage, i, terms[i].d_scores);
    }
    if constexpr (kRole == Role::kValueSide)
      named_barrier_wait(pair_barrier, 64);
    if constexpr (kSumsValues)
      multiply<kStreamed>([&](int i) -> auto & { return tiles_[i].d_value_; },
                          held_operand([&](int i) -> auto & { return terms[i].weights; }),
                          operand<Side::kRight, true>(value));
    if constexpr (kSumsHeads)
      multiply<kStreamed>(
          [&](int i) -> auto & { return tiles_[i].d_head_; },
          held_operand([&](int i) -> auto & { return terms[i].d_scores; }),
          operand<Side::kRight, true>(
              head, 0, tiles_[0].template first_column<Config::kHeadDim>(tiles_[0].d_head_)));
  }

  DEVICE void finish_query_gradient(u32 stage, const Step &step) {
    if constexpr (Config::kFused)
      if (step.first >= 0)
        add_query_gradient(warp_, shared_.d_scores(), stage, shared_.own_head, in_.scratch.d_query,
                           work_.scratch_row(in_.shape, in_.scratch, step.head) + step.first);
  }

  const Arguments &in_;
  Shared &shared_;
  const Work &work_;
  const u32 warp_;
  OwnHead own_head_;
  OwnValue own_value_;
  PerTile<BackwardTile> tiles_;
};

extern "C" __global__ __launch_bounds__(kThreads, Config::kBlocksPerUnit) void attnkit_backward(
    PARAMETER Source own_head, PARAMETER Source own_value, PARAMETER Source streamed_head,
    PARAMETER Source streamed_value, PARAMETER Shape shape, PARAMETER Schedule schedule,
    PARAMETER Scoring scoring, PARAMETER Mask mask, PARAMETER Mask d_mask,
    PARAMETER MaskTiles mask_tiles, PARAMETER Captured captured, PARAMETER RowScratch scratch,
    PARAMETER Rows d_head, PARAMETER Rows d_value, float scale, int slice) {
  const Arguments arguments{own_head, own_value, streamed_head, streamed_value, shape,    schedule,
                            scoring,  mask,      d_mask,        mask_tiles,     captured, scratch,
                            d_head,   d_value,   scale,         slice};
  if (Config::kPacked && *scratch.bad_offsets)
    return arguments.fill_results_with_nan();
  const auto run = [&](const Work &found) {
    if (Config::kRemainders && !has_marked_rows(found, shape, scratch))
      return;
    Shared &shared = dynamic_shared<Shared>();
    const Work &work = keep(found, shared.rows() + kStages * Config::kOwnsKeys);
    const u32 warp = uniform(threadIdx.x / 32);
    constexpr Role kFirst = Config::kWarpPairs ? Role::kValueSide : Role::kAlone;
    constexpr Role kSecond = Config::kWarpPairs ? Role::kKeySide : Role::kAlone;
    if (!Config::kWarpPairs || warp < 4)
      Block<kFirst>(arguments, shared, work, warp).run();
    else
      Block<kSecond>(arguments, shared, work, warp).run();
  };
  visit_work(shape, schedule, blockIdx.x, false, run);
}

} // namespace attnkit
