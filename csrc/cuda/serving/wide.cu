// The consumer of 64 and 128-line tiles, for prefill and for MLA with many heads: a warpgroup for
// each 64 lines, on `wgmma`. MLA's output is too wide for one warpgroup, so a second one follows
// the first: it is handed the weights, and sums the other half of the channels.
#include "cuda/serving/attend.cuh"

namespace attnkit {

class Consumer {
  static constexpr int kRows = Config::kRows, kSlices = Config::kSlices;
  static constexpr int kChannels = Config::kValueWidth / kSlices;
  using Scores = Accumulator<kKeys>;
  using Weights = Fragments<Element, kKeys>;
  using Output = Accumulator<kChannels>;
  using QueryTile = SharedTile<kRows, Config::kHeadWidth>;
  using LatentTile = SharedTile<kRows, Config::kValueWidth>;
  static_assert(kSlices == 1 || (kSlices == 2 && kRows == kGroupRows));

public:
  struct Tiles : Ring<Element> {
    [[no_unique_address]] Buffers<LatentTile, Config::kLatent> q_latent;
    QueryTile q;
  };

  struct Exchange {
    // From each thread of the leader to the same thread of the follower.
    Buffers<uint4[kGroupThreads], (kSlices > 1 ? Weights::kSteps : 0)> weights;
    Buffers<float2, (kSlices > 1 ? kGroupThreads : 0)> factors;
    Pipeline<1> queries, handover;

    DEVICE void init() {
      queries.init(kGroupThreads, kRows / 16);
      handover.init(kGroupThreads, 4);
    }
  };

  class QueryLoader {
    using Main = Gather<Config::Query, Element, Config::kHeadDim, QueryTile>;
    using Latent = Gather<Config::Query, Element, Config::kValueDim, LatentTile>;

  public:
    template <class Shared>
    DEVICE void load(const Arguments &in, Shared &shared, const Work &work) {
      const Line own(work.lines, Main::own_row());
      const bool present = Main::own_row() < work.lines.count;
      Barrier &full = shared.exchange.queries.acquire(at_);
      Main::start(shared.tiles.q, in.sources.q.at(own.token, 0, own.head), present);
      if constexpr (Config::kLatent)
        Latent::start(shared.tiles.q_latent[0], in.sources.q_latent.at(own.token, 0, own.head),
                      present);
      publish<Main::kWidens>(full, [&] { Main::widen(shared.tiles.q); });
      at_.advance();
    }

  private:
    Cursor<1> at_;
  };

  template <class Shared>
  DEVICE void attend(const Arguments &in, Shared &shared, const Work &work, int steps) {
    if (kSlices > 1 && group_ > 0)
      follow(in, shared, work, steps);
    else
      lead(in, shared, work, steps);
  }

private:
  DEVICE int first_row() const { return kSlices > 1 ? 0 : group_ * kGroupRows; }
  DEVICE int line(int half) const { return first_row() + thread_row(half); }

  template <class Shared>
  DEVICE void lead(const Arguments &in, Shared &shared, const Work &work, int steps) {
    Exchange &exchange = shared.exchange;
    const RowScores rows(in.batch, in.options, work, line(0));
    TileSoftmax softmax;
    Output out;
    out.clear();
    if (steps > 0)
      exchange.queries.wait(q_at_);
#pragma unroll 1
    for (int key = work.keys.begin; steps > 0; --steps, key += kKeys) {
      Scores scores;
      wait_for_stage(shared);
      start_matmul<Element, false>(scores, sum_columns(shared.tiles.q, first_row()),
                                   sum_columns(shared.tiles.k[at_.stage()]));
      if constexpr (Config::kLatent)
        start_matmul<Element, true>(scores, sum_columns(shared.tiles.q_latent[0]),
                                    sum_columns(shared.tiles.v[at_.stage()]));
      finish_matmuls<0>(scores);
      if (steps == 1) {
        exchange.queries.release(q_at_);
        q_at_.advance();
      }
      rows.apply(scores, key);
      softmax.weigh(scores, rows.unit(), {-0.0f, -0.0f});
      Weights weights;
      weights.round_from(scores);
      if constexpr (kSlices > 1) {
        Accumulator<8> factors{{1.0f, 1.0f, 1.0f, 1.0f}};
        softmax.rescale(factors);
        hand_over(exchange, {factors.at(0, 0), factors.at(1, 0)}, &weights);
      }
      softmax.rescale(out);
      start_matmul<Element, true>(out, weights, sum_rows(shared.tiles.v[at_.stage()]));
      finish_stage(shared, out);
    }
    RowResult results[2];
    FOR_UNROLLED (half, 2)
      results[half] = softmax.finish(half, sink_of(in, work, line(half)));
    if constexpr (kSlices > 1)
      hand_over(exchange, {results[0].factor, results[1].factor}, nullptr);
    FOR_UNROLLED (half, 2)
      store_line<false>(in, work, line(half), 0, out, half, results[half]);
  }

  template <class Shared>
  DEVICE void follow(const Arguments &in, Shared &shared, const Work &work, int steps) {
    Output out;
    out.clear();
#pragma unroll 1
    for (; steps > 0; --steps) {
      Weights weights;
      wait_for_stage(shared);
      const float2 factors = take_over(shared.exchange, &weights);
      if (__any_sync(kAllLanes, factors.x != 1.0f || factors.y != 1.0f))
        out.scale_rows({factors.x, factors.y});
      start_matmul<Element, true>(out, weights,
                                  sum_rows(shared.tiles.v[at_.stage()], kChannels / kChunk));
      finish_stage(shared, out);
    }
    const float2 factors = take_over(shared.exchange, nullptr);
    FOR_UNROLLED (half, 2)
      store_line<false>(in, work, line(half), kChannels, out, half, {half ? factors.y : factors.x});
  }

  template <class Shared> DEVICE void wait_for_stage(Shared &shared) const {
    shared.pipeline.wait(at_);
    // The copies are ordinary writes, which their threads could not wait for and fence.
    if constexpr (Config::kFence)
      fence_async_proxy();
  }
  template <class Shared> DEVICE void finish_stage(Shared &shared, Output &out) {
    finish_matmuls<0>(out);
    shared.pipeline.release(at_);
    at_.advance();
  }

  DEVICE void hand_over(Exchange &exchange, float2 factors, const Weights *weights) {
    Barrier &full = exchange.handover.acquire(handover_at_);
    exchange.factors[threadIdx.x % kGroupThreads] = factors;
    if (weights)
      FOR_UNROLLED (step, Weights::kSteps) {
        const u32(&x)[4] = weights->pairs[step];
        exchange.weights[step][threadIdx.x % kGroupThreads] = {x[0], x[1], x[2], x[3]};
      }
    full.arrive();
    handover_at_.advance();
  }
  DEVICE float2 take_over(Exchange &exchange, Weights *weights) {
    exchange.handover.wait(handover_at_);
    const float2 factors = exchange.factors[threadIdx.x % kGroupThreads];
    if (weights)
      FOR_UNROLLED (step, Weights::kSteps) {
        const uint4 x = exchange.weights[step][threadIdx.x % kGroupThreads];
        u32(&pairs)[4] = weights->pairs[step];
        pairs[0] = x.x, pairs[1] = x.y, pairs[2] = x.z, pairs[3] = x.w;
      }
    __syncwarp();
    exchange.handover.release(handover_at_);
    handover_at_.advance();
    return factors;
  }

  const int group_ = uniform(threadIdx.x / kGroupThreads - 1);
  Cursor<kStages> at_;
  Cursor<1> q_at_, handover_at_;
};

extern "C" __global__
__launch_bounds__(Config::kThreads, Config::kBlocksPerUnit) void attnkit_attend(
    PARAMETER Batch batch, PARAMETER Sources sources, PARAMETER Options options,
    PARAMETER Schedule schedule, PARAMETER Results results) {
  run_block<Consumer>({batch, sources, options, schedule, results});
}

} // namespace attnkit
