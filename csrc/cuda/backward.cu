// Hopper's kernel for the passes of backward_tile.cuh: a persistent block with one warp that loads
// and up to two warpgroups that compute 64 rows each.
#include "cuda/backward_tile.cuh"
#include "cuda/query_gradient.cuh"
#include "cuda/staged_store.cuh"

namespace attnkit {

using Element = Config::Element;
constexpr int kGroups = Config::kOwnRows / kGroupRows, kStages = Config::kStages;
constexpr int kStreamed = Config::kStreamedRows;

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
    for_each_work(in_.shape, in_.schedule, [&](Work &found) {
      if (Config::kRemainders && !has_marked_rows(found, in_.shape, in_.scratch))
        return;
      const auto [first_head, end_head] = found.query_heads(in_.shape, in_.schedule);
      const int kv_head = u32(first_head) / in_.shape.group;
#pragma unroll 1
      for (int head = first_head; head < end_head; ++head)
        found.steps += Steps(found, in_.mask_tiles, head).count();
      const Work &work = shared_.queue.push(work_at_, found);
      // Blocks share Q, dO and the sums of dQ in the L2 cache only while they are at the same rows.
      // Causal pairs stay so if each tile of rows is taken for all heads before the next: the long
      // tiles start together at the last rows, and the short ones go upwards and end there
      // together.
      const bool in_step = Config::kFused && !Config::kMask && in_.schedule.paired;
      const bool upwards = in_step && 2 * work.first >= work.band.kv_len;
      const int together = in_step ? end_head - first_head : 1;
      bool resident = false;
#pragma unroll 1
      for (int head = first_head; head < end_head; head += together) {
        const auto load_steps = [&](Step step) {
#pragma unroll 1
          do {
            load_streamed(work, kv_head, step);
            if (!resident)
              load_own(work, kv_head);
            resident = true;
          } while (in_step && ++step.head < end_head);
        };
        Steps(work, in_.mask_tiles, head).for_each(load_steps, upwards);
      }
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

class Consumer : BackwardTile {
  // These options leave no registers to keep the addresses of dS in from step to step.
  static constexpr bool kFresh =
      Config::kLateDp || Config::kDropout || Config::kSoftcap || Config::kExtraGradients;

public:
  DEVICE Consumer(const Arguments &arguments, const TensorMap &d_key_map,
                  const TensorMap &d_value_map, Shared &shared, int group)
      : BackwardTile(arguments, group), d_key_map_(d_key_map), d_value_map_(d_value_map),
        shared_(shared),
        fused_(shared.fused_room(), shared.fused_pipeline, shared.own_head, group) {}

  DEVICE void run() {
    shared_.queue.drain([&](const Work &work, int steps) {
      clear();
      if (steps > 0)
        accumulate(work, steps);
      if constexpr (Config::kStagedOutput) {
        store_staged(work, d_head_, in_.scale, d_key_map_);
        store_staged(work, d_value_, in_.scoring.keep_factor, d_value_map_);
      } else {
        store_gradients(work);
      }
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
    store_row_sums(work);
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
    // With kLateDp the registers cannot hold S and dP at once, so dP waits until P is rounded.
    constexpr bool kEarlyDp = kScore && !Config::kLateDp, kLateValue = kValue && !Config::kLateDp;
    const auto &head = shared_.head[at_.stage()];
    const auto &value = shared_.value[at_.stage()];
    ScoreTile scores, d_scores;
    StepTerms terms;
    const auto start_d_scores = [&] {
      start_matmul<Element, false>(d_scores, own_rows(shared_.own_value()), k_major(value));
    };
    const auto start_d_value = [&] {
      start_matmul<Element, true>(d_value_, terms.weights, sliced_rows(value, d_value_));
    };

    shared_.pipeline.wait(at_);
    start_matmul<Element, false>(scores, own_rows(shared_.own_head), k_major(head));
    if constexpr (kEarlyDp)
      start_d_scores();

    TileScores tile(in_.scoring, in_.mask, in_.mask_tiles, in_.captured, work,
                    shared_.steps[at_.stage()], group_);
    const bool has_large_lse = read_row_terms(shared_.rows[at_.stage()]);
    const auto lse = [&] { return first_lse(work, shared_.steps[at_.stage()].head); };
    finish_matmuls<kEarlyDp>(scores);
    weigh(tile, has_large_lse, lse, scores, terms);
    if constexpr (Config::kLateDp) {
      terms.weights.round_from(scores);
      start_d_scores();
      start_d_value();
      finish_matmuls<0>(d_scores, d_value_);
      differentiate_by_weights(tile, d_scores, terms);
    } else {
      if constexpr (kScore)
        finish_matmuls<0>(d_scores);
      differentiate(tile, has_large_lse, lse, scores, d_scores, terms);
    }
    if constexpr (kSumsRows)
      return release_stage();
    if constexpr (Config::kFused)
      fused_.publish(terms.d_scores, kFresh ? fresh_lane_index() : lane_index());

    SumBlock partial;
    if constexpr (kPreviousQuery)
      fused_.wait();
    turns_.take();
    if constexpr (kPreviousQuery)
      fused_.start(partial);
    if constexpr (kLateValue)
      start_d_value();
    if constexpr (kScore)
      start_matmul<Element, true>(d_head_, terms.d_scores, sliced_rows(head, d_head_));
    turns_.pass();
    if constexpr (kPreviousQuery)
      fused_.finish<kScore + kLateValue>(partial, in_.scratch.d_query, previous_row_);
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

  // Stores dK or dV through the room in which the warp stages its sums of dQ.
  template <int kColumns>
  DEVICE void store_staged(const Work &work, Accumulator<kColumns> &sums, float factor,
                           const TensorMap &map) {
    static_assert(!Config::kStagedOutput ||
                  sizeof(WarpRows<kColumns>) <= kWarpSumVectors * sizeof(float4));
    sums.scale_rows({factor, factor});
    start_staged_store<Element>(*reinterpret_cast<WarpRows<kColumns> *>(fused_.warp_room()), sums,
                                map, work.batch, work.head, work.k_start, work.band.kv_len,
                                work.first + group_ * kGroupRows);
  }

  DEVICE void release_stage() {
    shared_.pipeline.release(at_);
    at_.advance();
  }

  template <class Tile> DEVICE Operand<Tile, false> own_rows(const Tile &tile) const {
    return k_major(tile, group_ * kGroupRows);
  }
  template <class Tile, class Sums> DEVICE auto sliced_rows(const Tile &tile, Sums &sums) const {
    return mn_major(tile, u32(first_column<Tile::kColumns>(sums)) / kChunk);
  }
  const TensorMap &d_key_map_, &d_value_map_;
  Shared &shared_;
  FusedGradient fused_;
  // Taking turns at the gradients' matmuls pays only in the plain fused pass of head dim 128.
  static constexpr bool kTakesTurns = Config::kFused && Config::kHeadDim == 128 && !kFresh;
  const Turns<kTakesTurns ? kGroups : 1> turns_{group_};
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
    PARAMETER Rows d_head, PARAMETER Rows d_value, float scale, int slice,
    PARAMETER TensorMap d_key_map, PARAMETER TensorMap d_value_map) {
  const Arguments arguments{own_head, own_value, streamed_head, streamed_value, shape,    schedule,
                            scoring,  mask,      d_mask,        mask_tiles,     captured, scratch,
                            d_head,   d_value,   scale,         slice};
  Shared &shared = dynamic_shared<Shared>();
  allow_overlap();
  if (Config::kPacked && *scratch.bad_offsets) {
    arguments.fill_results_with_nan();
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
      [&](int group) { Consumer(arguments, d_key_map, d_value_map, shared, group).run(); });
}

} // namespace attnkit
