// Every pass of the backward: a block keeps one pair of tiles and streams the other pair past it.
//
//   owns      resident   streamed   S       dP       kScoreGradient   kValueGradient   kFused
//   keys      K, V       Q, dO      K Q^T   V dO^T   dK += dS Q       dV += P dO       dQ += dS^T K
//   queries   Q, dO      K, V       Q K^T   dO V^T   dQ += dS K
//
// "Head" tiles (Q, K) have kHeadDim columns and "value" tiles (V, dO) have kValueDim.
// With kDeltas, a block that owns queries adds each row's sum of P dP to its delta in place of dQ.
// With kRemainders, it finds the `lse_remainder` of rows with a large LSE, and skips other tiles.
// Registers hold kHeadSlice or kValueSlice columns of a gradient: a wider one takes two launches.
#include "cuda/query_gradient.cuh"
#include "cuda/tile_gradients.cuh"

namespace attnkit {

using Element = Config::Element;
constexpr int kGroups = Config::kOwnRows / kGroupRows, kStages = Config::kStages;
constexpr int kStreamed = Config::kStreamedRows;

struct Arguments {
  const TensorMap &own_head, &own_value, &streamed_head, &streamed_value;
  const Shape &shape;
  const Schedule &schedule;
  const Scoring &scoring;
  const Mask &mask, &d_mask;
  const MaskTiles &mask_tiles;
  const Captured &captured;
  const RowScratch &scratch;
  const Rows &d_head, &d_value;
  float scale;
  int slice;
};

using OwnHeadTile = SharedTile<Config::kOwnRows, Config::kHeadDim>;
using OwnValueTile = SharedTile<Config::kOwnRows, Config::kValueDim>;
using FusedGradient = QueryGradient<Element, OwnHeadTile, kStreamed, Config::kStagedSums>;

// A pass without dP keeps no value tile, and one that is not fused needs no room for dQ.
constexpr int kOwnValueBytes = Config::kScoreGradient * sizeof(OwnValueTile);
constexpr int kFusedBytes = Config::kFused * FusedGradient::kRoomBytes;

struct Shared {
  DEVICE OwnValueTile &own_value() { return *reinterpret_cast<OwnValueTile *>(optional); }
  DEVICE u8 *fused_room() { return optional + kOwnValueBytes; }

  OwnHeadTile own_head;
  SharedTile<kStreamed, Config::kHeadDim> head[kStages];
  SharedTile<kStreamed, Config::kValueDim> value[kStages];
  alignas(1024) u8 optional[kOwnValueBytes + kFusedBytes + 1];
  RowPair rows[kStages][kStreamed / 2];
  Step steps[kStages];
  WorkQueue<Work> queue;
  Pipeline<1> own_pipeline;
  Pipeline<kStages> pipeline;
  Pipeline<2> fused_pipeline;
};
static_assert(sizeof(Shared) <= Config::kSharedBytes);

class Producer {
public:
  DEVICE Producer(const Arguments &arguments, Shared &shared) : in_(arguments), shared_(shared) {}

  DEVICE void run() {
    // A block that owns keys serves several query heads: a whole group, or a share of one.
    const int heads = u32(in_.shape.heads) / in_.schedule.heads_per_batch;
    for_each_work(in_.shape, in_.schedule, [&](Work &found) {
      if (Config::kRemainders && !has_marked_rows(found, in_.shape, in_.scratch))
        return;
      const int first_head = found.head * heads, kv_head = u32(first_head) / in_.shape.group;
#pragma unroll 1
      for (int head = first_head; head < first_head + heads; ++head)
        found.steps += Steps(found, in_.mask_tiles, head).count();
      const Work &work = shared_.queue.push(work_at_, found);
      bool resident = false;
#pragma unroll 1
      for (int head = first_head; head < first_head + heads; ++head)
        Steps(work, in_.mask_tiles, head).for_each([&](const Step &step) {
          load_streamed(work, kv_head, step);
          if (!resident)
            load_own(work, kv_head);
          resident = true;
        });
    });
    shared_.queue.close(work_at_);
    // What follows the last pass waits only for it, so none may end before the one before it.
    if (blockIdx.x == 0)
      wait_for_overlapped();
  }

private:
  template <bool kKeys, class Tile>
  DEVICE static void load(Tile &tile, const TensorMap &map, Barrier &done, const Work &work,
                          int head, int kv_head, int first) {
    if constexpr (kKeys)
      load_key_rows(tile, map, done, work, kv_head, first);
    else
      load_query_rows(tile, map, done, work, head, first);
  }

  DEVICE void load_own(const Work &work, int kv_head) {
    constexpr bool kKeys = Config::kOwnsKeys, kBoth = Config::kScoreGradient;
    Barrier &full = shared_.own_pipeline.acquire(own_at_);
    if (elect_one()) {
      full.arrive_expecting(sizeof(OwnHeadTile) + kBoth * sizeof(OwnValueTile));
      load<kKeys>(shared_.own_head, in_.own_head, full, work, work.head, kv_head, work.first);
      if constexpr (kBoth)
        load<kKeys>(shared_.own_value(), in_.own_value, full, work, work.head, kv_head, work.first);
    }
    own_at_.advance();
  }

  DEVICE void load_streamed(const Work &work, int kv_head, const Step &step) {
    constexpr bool kKeys = !Config::kOwnsKeys;
    constexpr int kRowBytes = kKeys ? 0 : sizeof(shared_.rows[0]);
    Barrier &full = shared_.pipeline.acquire(at_);
    if (elect_one()) {
      const int stage = at_.stage(), first = step.first;
      write_step(shared_.steps[stage], step, work, in_.scoring);
      full.arrive_expecting(sizeof(shared_.head[0]) + sizeof(shared_.value[0]) + kRowBytes);
      load<kKeys>(shared_.head[stage], in_.streamed_head, full, work, step.head, kv_head, first);
      load<kKeys>(shared_.value[stage], in_.streamed_value, full, work, step.head, kv_head, first);
      if constexpr (!kKeys) {
        const u64 row = work.scratch_row(in_.shape, in_.scratch, step.head) + first;
        bulk_load(shared_.rows[stage], in_.scratch.pairs + row / 2, kRowBytes, full);
      }
    }
    at_.advance();
  }

  const Arguments &in_;
  Shared &shared_;
  Cursor<2> work_at_;
  Cursor<1> own_at_;
  Cursor<kStages> at_;
};

class Consumer {
public:
  DEVICE Consumer(const Arguments &arguments, Shared &shared, int group)
      : in_(arguments), shared_(shared), group_(group),
        fused_(shared.fused_room(), shared.fused_pipeline, shared.own_head, group) {}

  DEVICE void run() {
    shared_.queue.drain([&](const Work &work, int steps) {
      d_head_.clear();
      d_value_.clear();
      if (steps > 0)
        accumulate(work, steps);
      if constexpr (Config::kScoreGradient && !Config::kDeltas)
        store<Config::kHeadDim>(work, d_head_, in_.scale, in_.d_head);
      if constexpr (Config::kValueGradient)
        store<Config::kValueDim>(work, d_value_, in_.scoring.keep_factor, in_.d_value);
    });
    fused_.drain();
  }

private:
  DEVICE void accumulate(const Work &work, int steps) {
    if constexpr (!Config::kOwnsKeys)
      load_own_row_terms(work);
    shared_.own_pipeline.wait(own_at_);
    if constexpr (Config::kFused)
      step<false>(work);
#pragma unroll 1
    for (int left = steps - Config::kFused; left > 0; --left)
      step<Config::kFused>(work);
    if constexpr (Config::kDeltas)
      add_deltas(work);
    if constexpr (Config::kRemainders)
      FOR_UNROLLED (half, 2)
        store_remainder(work, in_.shape, in_.scratch, in_.scoring, own_row(work, half),
                        d_head_.at(half, 0));
    if constexpr (Config::kFused) {
      SumBlock partial;
      fused_.wait();
      fused_.start(partial);
      fused_.finish<0>(partial, in_.scratch.d_query, previous_row_);
    }
    shared_.own_pipeline.release(own_at_);
    own_at_.advance();
  }

  // With kPreviousQuery, also finishes the fused dQ of the step before.
  template <bool kPreviousQuery> DEVICE void step(const Work &work) {
    constexpr bool kScore = Config::kScoreGradient, kValue = Config::kValueGradient;
    const auto &head = shared_.head[at_.stage()];
    const auto &value = shared_.value[at_.stage()];
    ScoreTile scores, d_scores;
    ScoreFragments weights, d_score_fragments, d_changed;
    const bool adds_extra_gradients =
        Config::kExtraGradients && first_column<Config::kHeadDim>(d_head_) == 0;

    shared_.pipeline.wait(at_);
    start_matmul<Element, false>(scores, own_rows(shared_.own_head), k_major(head));
    if constexpr (kScore)
      start_matmul<Element, false>(d_scores, own_rows(shared_.own_value()), k_major(value));

    TileScores tile(in_.scoring, in_.mask, in_.mask_tiles, in_.captured, work,
                    shared_.steps[at_.stage()], group_);
    rows_.streamed = shared_.rows[at_.stage()];
    const bool has_large_lse = rows_.has_large_lse();
    const auto lse = [&] {
      const int head = shared_.steps[at_.stage()].head;
      return in_.scratch.lse + work.lse_row(in_.shape, head);
    };
    finish_matmuls<kScore>(scores);
    tile.cap(scores);
    // The weights are worked out while dP is still running, unless the slope needs what they
    // overwrite. The gradients of a mask and of captured tensors lack the slope, so then we copy.
    constexpr bool kNeedsCapped = Config::kSoftcap || Hook::kDerivativeReadsScore;
    constexpr bool kSlopeFirst =
        kScore && kNeedsCapped && !Config::kExtraGradients && !Config::kDeltas;
    ScoreTile capped;
    if constexpr (!kSlopeFirst)
      capped = scores;
    if constexpr (!kSlopeFirst)
      recompute_weights(tile, rows_, has_large_lse, lse, scores);
    if constexpr (Config::kRemainders)
      return add_up_rows(scores);
    if constexpr (kScore) {
      finish_matmuls<0>(d_scores);
      centre_gradients(
          tile, rows_, in_.scoring.keep_factor, d_scores, [&](int half, int slot, bool kept) {
            float &score = scores.at(half, slot);
            d_scores.at(half, slot) *= kSlopeFirst ? tile.slope(half, slot, score) : score;
            if (!kSlopeFirst && !kept)
              score = 0.0f;
          });
      if constexpr (kSlopeFirst) {
        recompute_weights(tile, rows_, has_large_lse, lse, scores);
        FOR_EACH_SCORE (half, slot)
          d_scores.at(half, slot) = times_or_zero(scores.at(half, slot), d_scores.at(half, slot));
      }
      if constexpr (Config::kDeltas)
        return add_up_rows(d_scores);
      if (!Hook::kScore && adds_extra_gradients)
        add_mask_gradient(tile, in_.d_mask, d_scores);
      if constexpr (Hook::kScore && Config::kExtraGradients)
        d_changed.round_from(d_scores);
      if constexpr ((Config::kSoftcap || Hook::kHasSlope) && !kSlopeFirst)
        FOR_EACH_SCORE (half, slot)
          d_scores.at(half, slot) =
              times_or_zero(d_scores.at(half, slot), tile.slope(half, slot, capped.at(half, slot)));
      d_score_fragments.round_from(d_scores);
    }
    if constexpr (kValue) {
      weights.round_from(scores);
      if constexpr (kSlopeFirst || !kScore)
        tile.drop(weights);
    }
    if (Hook::kScore && adds_extra_gradients)
      add_captured_gradients(tile, in_.captured, capped, d_changed);
    // These options leave no registers to keep the addresses in from step to step.
    constexpr bool kCrowded = Config::kDropout || Config::kSoftcap || Config::kExtraGradients;
    if constexpr (Config::kFused)
      fused_.publish(d_score_fragments, kCrowded ? fresh_lane_index() : lane_index());

    SumBlock partial;
    if constexpr (kPreviousQuery)
      fused_.wait();
    if constexpr (kPreviousQuery)
      fused_.start(partial);
    if constexpr (kValue)
      start_matmul<Element, true>(d_value_, weights, sliced_rows(value, d_value_));
    if constexpr (kScore)
      start_matmul<Element, true>(d_head_, d_score_fragments, sliced_rows(head, d_head_));
    if constexpr (kPreviousQuery)
      fused_.finish<kScore + kValue>(partial, in_.scratch.d_query, previous_row_);
    if constexpr (Config::kFused) {
      const Step &step = shared_.steps[at_.stage()];
      previous_row_ = work.scratch_row(in_.shape, in_.scratch, step.head) + step.first;
    }
    wait_for_matmuls<0>();
    if constexpr (kScore)
      d_head_.pin();
    if constexpr (kValue)
      d_value_.pin();
    release_stage();
  }

  // Ends a step of a pass that gives one sum for each row.
  DEVICE void add_up_rows(ScoreTile &terms) {
    FOR_EACH_SCORE (half, slot)
      d_head_.at(half, 0) += terms.at(half, slot);
    release_stage();
  }

  DEVICE void release_stage() {
    shared_.pipeline.release(at_);
    at_.advance();
  }

  template <class Tile> DEVICE Operand<Tile, false> own_rows(const Tile &tile) const {
    return k_major(tile, group_ * kGroupRows);
  }
  template <int kDim, int kColumns> DEVICE int first_column(const Accumulator<kColumns> &) const {
    return kColumns < kDim ? in_.slice * kColumns : 0;
  }
  template <class Tile, class Sums> DEVICE auto sliced_rows(const Tile &tile, Sums &sums) const {
    return mn_major(tile, u32(first_column<Tile::kColumns>(sums)) / kChunk);
  }
  DEVICE int own_row(const Work &work, int half) const {
    return work.first + group_ * kGroupRows + thread_row(half);
  }

  DEVICE void load_own_row_terms(const Work &work) {
    const i64 start = work.scratch_row(in_.shape, in_.scratch, work.head);
    FOR_UNROLLED (half, 2) {
      const u32 row = lesser(own_row(work, half), work.band.q_len - 1);
      const RowPair &pair = in_.scratch.pairs[u64(start + row) / 2];
      rows_.own.lse[half] = pair.lse[row % 2];
      rows_.own.delta[half] = Config::kDeltas ? 0.0f : pair.delta[row % 2];
    }
  }
  DEVICE void add_deltas(const Work &work) {
    const i64 start = work.scratch_row(in_.shape, in_.scratch, work.head);
    FOR_UNROLLED (half, 2) {
      const int row = own_row(work, half);
      const float sum = quad_sum(d_head_.at(half, 0));
      if (row < work.band.q_len && threadIdx.x % 4 == 0)
        in_.scratch.pairs[u64(start + row) / 2].delta[row % 2] += sum;
    }
  }

  template <int kDim, int kColumns>
  DEVICE void store(const Work &work, Accumulator<kColumns> &sums, float factor,
                    const Rows &to) const {
    const int first = first_column<kDim>(sums);
    FOR_UNROLLED (half, 2) {
      const int row = own_row(work, half);
      store_row<Element>(sums, half, factor,
                         to.at(work.tensor_batch(), work.head, work.own_start() + row) + first,
                         row < work.own_length() ? to.width - first : 0);
    }
  }

  const Arguments &in_;
  Shared &shared_;
  const int group_;
  FusedGradient fused_;
  Accumulator<Config::kHeadSlice> d_head_;
  Accumulator<Config::kValueSlice> d_value_;
  RowTerms rows_;
  i64 previous_row_;
  Cursor<1> own_at_;
  Cursor<kStages> at_;
};

extern "C" __global__
__launch_bounds__((kGroups + 1) * kGroupThreads, Config::kBlocksPerUnit) void attnkit_backward(
    PARAMETER TensorMap own_head, PARAMETER TensorMap own_value, PARAMETER TensorMap streamed_head,
    PARAMETER TensorMap streamed_value, PARAMETER Shape shape, PARAMETER Schedule schedule,
    PARAMETER Scoring scoring, PARAMETER Mask mask, PARAMETER Mask d_mask,
    PARAMETER MaskTiles mask_tiles, PARAMETER Captured captured, PARAMETER RowScratch scratch,
    PARAMETER Rows d_head, PARAMETER Rows d_value, float scale, int slice) {
  const Arguments arguments{own_head, own_value, streamed_head, streamed_value, shape,    schedule,
                            scoring,  mask,      d_mask,        mask_tiles,     captured, scratch,
                            d_head,   d_value,   scale,         slice};
  Shared &shared = dynamic_shared<Shared>();
  allow_overlap();
  if (Config::kPacked && *scratch.bad_offsets) {
    const int tokens = Config::kOwnsKeys ? shape.kv_len : shape.q_len;
    if constexpr (Config::kScoreGradient)
      fill_with_nan(d_head, schedule.heads_per_batch, tokens);
    if constexpr (Config::kValueGradient)
      fill_with_nan(d_value, schedule.heads_per_batch, tokens);
    return wait_for_overlapped();
  }
  if (threadIdx.x == 0) {
    shared.queue.pipeline.init(1, 4 * kGroups);
    shared.own_pipeline.init(1, 4 * kGroups);
    shared.pipeline.init(1, 4 * kGroups);
    shared.fused_pipeline.init(4 * kGroups, 4 * kGroups);
  }
  specialise_warps<Registers<kGroups, Config::kProducerRegisters, Config::kBlocksPerUnit>>(
      [&] { Producer(arguments, shared).run(); },
      [&](int group) { Consumer(arguments, shared, group).run(); });
}

} // namespace attnkit
