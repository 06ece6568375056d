// The forward pass: a persistent block with one warp that loads and up to three warpgroups that
// compute 64 query rows each. One warpgroup's softmax runs beside the others' matmuls.
#include "cuda/forward_tile.cuh"
#include "cuda/fp8_scores.cuh"
#include "cuda/staged_store.cuh"

namespace attnkit {

// Q and K are `Dotted`. If that is FP8, each of their kHeadDim columns holds two channels.
using Dotted = Config::Dotted;
using Element = Config::Element;
constexpr bool kFp8 = kBytesOf<Dotted> == 1;
// The warpgroups take neighbouring rows of one head, or with kOwnHeads the same rows of several.
constexpr int kRowGroups = Config::kOwnRows / kGroupRows;
constexpr int kGroups = kRowGroups * Config::kOwnHeads, kStages = Config::kStages;
using Queries = SharedTile<Config::kOwnRows, Config::kHeadDim>;

// With kOnes, ones follow the channels of V, so that P V also adds up each row's weights.
using Values = SharedTile<Config::kStreamedRows, Config::kValueDim>;
using ValuesAndOnes = SharedTile<Config::kStreamedRows, Config::kValueDim + Config::kOnes * kChunk>;
static_assert(!Config::kOnes || (Config::kValueDim % kChunk == 0 && !Config::kDropout));

using StagedOutput = WarpRows<Config::kValueDim>;
constexpr int kMaskBytes = Config::kStagedMask * kStages * sizeof(MaskTile);
constexpr int kOutputBytes = Config::kStagedOutput * 4 * kGroups * sizeof(StagedOutput);

struct Shared {
  DEVICE MaskTile &mask(int stage) { return reinterpret_cast<MaskTile *>(optional)[stage]; }
  DEVICE StagedOutput &output(int warp) {
    return reinterpret_cast<StagedOutput *>(optional + kMaskBytes)[warp];
  }

  Queries q[Config::kOwnHeads];
  SharedTile<Config::kStreamedRows, Config::kHeadDim> k[kStages];
  ValuesAndOnes v[kStages];
  alignas(1024) u8 optional[kMaskBytes + kOutputBytes + 1];
  Step steps[kStages];
  WorkQueue<Work> queue;
  Pipeline<1> q_pipeline;
  Pipeline<kStages> k_pipeline, v_pipeline;
  float longest_key; // FP8 only. It comes with Q
};
static_assert(sizeof(Shared) <= Config::kSharedBytes);

class Producer {
public:
  DEVICE Producer(const Arguments &arguments, const TensorMap &mask_map, Shared &shared)
      : in_(arguments), mask_map_(mask_map), shared_(shared) {}

  DEVICE void run() {
    if constexpr (kFp8)
      wait_for_overlapped();
    for_each_work(in_.shape, in_.schedule, [&](Work &found) {
      found.head *= Config::kOwnHeads;
      const Steps steps(found, in_.mask_tiles, found.head);
      found.steps = steps.count();
      const int kv_head = u32(found.head) / in_.shape.group;
      const Work &work = shared_.queue.push(work_at_, found);
      // V trails K by one step, as its use does. The first K goes ahead of Q, whose room the
      // consumers give back later.
      int trailing = -1;
      steps.for_each([&](const Step &step) {
        load_k(work, kv_head, step);
        if (trailing < 0)
          load_q(work);
        else
          load_v(work, kv_head, trailing);
        trailing = step.first;
      });
      if (trailing >= 0)
        load_v(work, kv_head, trailing);
    });
    shared_.queue.close(work_at_);
  }

private:
  DEVICE void load_q(const Work &work) {
    const float key = kFp8 ? longest_key(in_.key_norms, in_.shape, work) : 0.0f;
    Barrier &full = shared_.q_pipeline.acquire(q_at_);
    if (elect_one()) {
      if constexpr (kFp8)
        shared_.longest_key = key;
      full.arrive_expecting(sizeof(shared_.q));
      FOR_UNROLLED (head, Config::kOwnHeads)
        load_query_rows(shared_.q[head], in_.q, full, work, work.head + head, work.first);
    }
    q_at_.advance();
  }
  DEVICE void load_k(const Work &work, int kv_head, const Step &step) {
    Barrier &full = shared_.k_pipeline.acquire(k_at_);
    if (elect_one()) {
      write_step(shared_.steps[k_at_.stage()], step, work, in_.scoring);
      const bool biased = Config::kStagedMask && in_.mask.is_staged && (step.flags & kBiased);
      full.arrive_expecting(sizeof(shared_.k[0]) + biased * sizeof(MaskTile));
      load_key_rows(shared_.k[k_at_.stage()], in_.k, full, work, kv_head, step.first);
      if (biased)
        load_mask(shared_.mask(k_at_.stage()), full, work, step.first);
    }
    k_at_.advance();
  }
  DEVICE void load_mask(MaskTile &tile, Barrier &full, const Work &work, int first_key) const {
    const int head = in_.mask.head_stride ? work.head : 0;
    const int batch = in_.mask.batch_stride ? work.batch : 0;
    FOR_UNROLLED (chunk, MaskTile::kChunks)
      mask_map_.load(tile.chunks[chunk], full, first_key + chunk * kChunk, work.first, head, batch);
  }
  DEVICE void load_v(const Work &work, int kv_head, int first) {
    Barrier &full = shared_.v_pipeline.acquire(v_at_);
    if (elect_one()) {
      auto &values = reinterpret_cast<Values &>(shared_.v[v_at_.stage()]);
      full.arrive_expecting(sizeof(values));
      load_key_rows(values, in_.v, full, work, kv_head, first);
    }
    v_at_.advance();
  }

  const Arguments &in_;
  const TensorMap &mask_map_;
  Shared &shared_;
  Cursor<2> work_at_;
  Cursor<1> q_at_;
  Cursor<kStages> k_at_, v_at_;
};

class Consumer {
public:
  DEVICE Consumer(const Arguments &arguments, const TensorMap &out_map, Shared &shared, int group)
      : in_(arguments), out_map_(out_map), shared_(shared), group_(group), turns_(group) {}

  DEVICE void run() {
    shared_.queue.drain([&](const Work &work, int steps) {
      if constexpr (Config::kScales)
        dot_factor_ = in_.scales.of_dots(work.batch, kv_head_of(work, in_.shape));
      if (kFp8 && steps > 0 && __builtin_expect(needs_16_bits(), false))
        return attend_in_16_bits(work, steps);
      Output out;
      out.clear();
      Softmax softmax;
      if (steps > 0)
        attend(work, steps, softmax, out);
      store(work, softmax, out);
    });
    if constexpr (Config::kStagedOutput)
      finish_staged_stores();
  }

private:
  using Output = ForwardTile::Output;
  using Softmax = ForwardTile::Softmax;

  DEVICE ForwardTile rows() const { return {in_, dot_factor_}; }
  DEVICE int own_head() const { return Config::kOwnHeads > 1 ? group_ : 0; }
  DEVICE int row_group() const { return Config::kOwnHeads > 1 ? 0 : group_; }
  DEVICE const Queries &own_queries() const { return shared_.q[own_head()]; }

  DEVICE void attend(const Work &work, int steps, Softmax &softmax, Output &out) {
    ScoreFragments weights;
    take_q();
    {
      ScoreTile scores;
      start_scores(scores);
      turns_.pass();
      weigh(work, steps == 1, softmax, scores, weights);
    }
#pragma unroll 1
    for (int left = steps - 1; left > 0; --left) {
      ScoreTile scores;
      start_scores(scores);
      start_values(out, weights);
      turns_.pass();
      weigh(work, left == 1, softmax, scores, weights, out);
    }
    start_values(out, weights);
    finish_values(out);
  }

  DEVICE void store(const Work &work, Softmax &softmax, Output &out) {
    const int head = work.head + own_head();
    if constexpr (Config::kStagedOutput) {
      float factors[2];
      rows().finish(work, head, row_group(), softmax, out,
                    [&](int half, int, float factor) { factors[half] = factor; });
      out.scale_rows(factors);
      start_staged_store<Element>(shared_.output(uniform(threadIdx.x / 32) - 4), out, out_map_,
                                  work.batch, head, work.q_start, work.band.q_len,
                                  work.first + row_group() * kGroupRows);
    } else {
      rows().store(work, head, row_group(), softmax, out);
    }
  }

  DEVICE void take_q() {
    shared_.q_pipeline.wait(q_at_);
    if constexpr (Config::kQueryInRegisters) {
      q_.load(own_queries(), row_group() * kGroupRows);
      release_q();
    }
  }
  DEVICE void release_q() {
    shared_.q_pipeline.release(q_at_);
    q_at_.advance();
  }

  DEVICE void release_k() {
    shared_.k_pipeline.release(k_at_);
    k_at_.advance();
  }

  DEVICE auto queries() const {
    return [this](int step, u32(&words)[4]) {
      if constexpr (Config::kQueryInRegisters)
        FOR_UNROLLED (i, 4)
          words[i] = q_.pairs[step][i];
      else
        load_matrices(words, q_.address(own_queries(), row_group() * kGroupRows, step));
    };
  }
  // It waits for Q, and leaves it for `take_q`.
  template <class Format = Dotted> DEVICE bool needs_16_bits() {
    if constexpr (kBytesOf<Format> == 1) {
      const ScoreScale &scale = in_.scoring.scale;
      const float factor = scale.inner * scale.outer * (Config::kScales ? dot_factor_ : 1.0f);
      shared_.q_pipeline.wait(q_at_);
      const float key = shared_.longest_key;
      const float query = longest_query<Format>(own_queries(), row_group() * kGroupRows);
      const bool too_large = fast_sqrt(query * key) * fabsf(factor) > kLargestTerm;
      return uniform(named_barrier_any(1 + kGroups + group_, kGroupThreads, too_large));
    }
    return false;
  }

  // If this shared its sums with `attend`, the assembler would run all matmuls one at a time.
  template <class Format = Dotted> DEVICE void attend_in_16_bits(const Work &work, int steps) {
    if constexpr (kBytesOf<Format> == 1) {
      Output out;
      out.clear();
      Softmax softmax;
      take_q();
#pragma unroll 1
      for (int left = steps; left > 0; --left) {
        ScoreTile scores;
        ScoreFragments weights;
        shared_.k_pipeline.wait(k_at_);
        turns_.take();
        turns_.pass();
        multiply_in_16_bits<Format, Config::kQueryInRegisters>(scores, queries(),
                                                               shared_.k[k_at_.stage()]);
        softmax.unsettle();
        weigh<false>(work, left == 1, softmax, scores, weights, out);
        start_values(out, weights);
        finish_values(out);
      }
      store(work, softmax, out);
    }
  }

  DEVICE void start_scores(ScoreTile &scores) {
    shared_.k_pipeline.wait(k_at_);
    turns_.take();
    const auto keys = k_major(shared_.k[k_at_.stage()]);
    if constexpr (Config::kQueryInRegisters)
      start_matmul<Dotted, false>(scores, q_, keys);
    else
      start_matmul<Dotted, false>(scores, k_major(own_queries(), row_group() * kGroupRows), keys);
  }

  // `out` is there from the second step on. With kRunning, matmuls are still writing both.
  template <bool kRunning = true, class... Earlier>
  DEVICE void weigh(const Work &work, bool last, Softmax &softmax, ScoreTile &scores,
                    ScoreFragments &weights, Earlier &...out) {
    TileScores tile(in_.scoring, in_.mask, in_.mask_tiles, in_.captured, work,
                    shared_.steps[k_at_.stage()], row_group(), &shared_.mask(k_at_.stage()));
    if constexpr (kRunning)
      finish_matmuls<sizeof...(out)>(scores);
    if constexpr (!Config::kStagedMask)
      release_k();
    if (!Config::kQueryInRegisters && last)
      release_q();
    rows().score(tile, scores);
    if constexpr (Config::kStagedMask)
      release_k();
    if constexpr (kRunning)
      (finish_values(out), ...);
    rows().make_weights(tile, softmax, scores, weights, out...);
  }

  DEVICE void start_values(Output &out, ScoreFragments &weights) {
    shared_.v_pipeline.wait(v_at_);
    start_matmul<Element, true>(out, weights, mn_major(shared_.v[v_at_.stage()]));
  }
  DEVICE void finish_values(Output &out) {
    finish_matmuls<0>(out);
    shared_.v_pipeline.release(v_at_);
    v_at_.advance();
  }

  const Arguments &in_;
  const TensorMap &out_map_;
  Shared &shared_;
  const int group_;
  const Turns<kGroups> turns_;
  Fragments<Dotted, Config::kHeadDim> q_;
  float dot_factor_;
  Cursor<1> q_at_;
  Cursor<kStages> k_at_, v_at_;
};

extern "C" __global__
__launch_bounds__((kGroups + 1) * kGroupThreads, Config::kBlocksPerUnit) void attnkit_forward(
    PARAMETER TensorMap q, PARAMETER TensorMap k, PARAMETER TensorMap v, PARAMETER Shape shape,
    PARAMETER Schedule schedule, PARAMETER Scoring scoring, PARAMETER HeadScales scales,
    PARAMETER Mask mask, PARAMETER MaskTiles mask_tiles, PARAMETER Captured captured,
    PARAMETER Rows out, float *lse, const float *key_norms, u64 *faults,
    PARAMETER TensorMap mask_map, PARAMETER TensorMap out_map) {
  const Arguments arguments{q,    k,          v,        shape, schedule, scoring,  scales,
                            mask, mask_tiles, captured, out,   lse,      key_norms};
  Shared &shared = held_dynamic_shared<Shared>();
  if (Config::kPacked && has_bad_offsets(shape, faults)) {
    arguments.fill_results_with_nan();
    return wait_for_overlapped();
  }
  if (threadIdx.x == 0) {
    q.prefetch(), k.prefetch(), v.prefetch();
    if constexpr (Config::kStagedOutput)
      out_map.prefetch();
    shared.queue.pipeline.init(1, 4 * kGroups);
    shared.q_pipeline.init(1, 4 * kGroups);
    shared.k_pipeline.init(1, 4 * kGroups);
    shared.v_pipeline.init(1, 4 * kGroups);
  }
  if constexpr (Config::kOnes)
    for (auto &tile : shared.v)
      for (int i = threadIdx.x; i < tile.kChunkBytes / 4; i += blockDim.x)
        reinterpret_cast<u32 *>(tile.chunks[Values::kChunks])[i] = Element::pack(1.0f, 1.0f);
  specialise_warps<Registers<kGroups, Config::kProducerRegisters, Config::kBlocksPerUnit>>(
      [&] { Producer(arguments, mask_map, shared).run(); },
      [&](int group) { Consumer(arguments, out_map, shared, group).run(); });
}

} // namespace attnkit
