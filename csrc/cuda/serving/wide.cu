// The consumer of 64 and 128-line tiles, for prefill and for MLA with many heads: a warpgroup for
// each 64 lines, on `wgmma`. Values above 256 channels are too wide for one, so a second follows
// the first: it is handed the weights, and sums the other half of the channels.
#include "cuda/serving/attend.cuh"
#include "cuda/serving/handover.cuh"
#include "cuda/serving/widened_keys.cuh"

namespace attnkit {

constexpr int kRows = Config::kRows, kChannels = Config::kValueWidth / Config::kSlices;
constexpr bool kFollowed = Config::kSlices > 1;
// Issuing a Q K with the P V before it holds two stages, so it needs a third to load.
// It also takes the registers that the loads of a bias would need.
constexpr bool kOverlaps = kRows > kGroupRows &&kStages > 2 && !Config::kQqBias;
static_assert(!kFollowed || (Config::kSlices == 2 && kRows == kGroupRows));

using Scores = Accumulator<kKeys>;
using Weights = Fragments<Element, kKeys>;
using Output = Accumulator<kChannels>;
using QueryTile = SharedTile<kRows, Config::kHeadWidth>;
using LatentTile = SharedTile<kRows, Config::kValueWidth>;

struct Wide {
  struct Tiles : Ring {
    QueryTile queries[1 + Config::kLatent * sizeof(LatentTile) / sizeof(QueryTile)];

    DEVICE QueryTile &q() { return queries[0]; }
    DEVICE LatentTile &q_latent() { return *reinterpret_cast<LatentTile *>(queries + 1); }
  };
  struct Exchange {
    Spares<Handover<Weights>, kFollowed> handover;
    Pipeline<1> queries;

    DEVICE void init() {
      queries.init(kGroupThreads, kRows / 16);
      if constexpr (kFollowed)
        handover[0].init();
    }
  };
  class QueryLoader;
  class Consumer;
};

class Wide::QueryLoader {
  using Main = Gather<Config::Query, Element, Config::kHeadDim, QueryTile>;
  using Latent = Gather<Config::Query, Element, Config::kValueDim, LatentTile>;

public:
  DEVICE void load(const Arguments &in, Shared<Wide> &shared, const Work &work) {
    const Line own(work.lines, Main::own_row());
    const bool present = Main::own_row() < work.lines.count;
    Barrier &full = shared.exchange.queries.acquire(at_);
    Main::start(shared.tiles.q(), in.sources.q.at(own.token, 0, own.head), present);
    if constexpr (Config::kLatent)
      Latent::start(shared.tiles.q_latent(), in.sources.q_latent.at(own.token, 0, own.head),
                    present);
    publish<Main::kWidens>(full, [&] { Main::widen(shared.tiles.q()); });
    at_.advance();
  }

private:
  Cursor<1> at_;
};

class Wide::Consumer {
public:
  DEVICE Consumer(const Arguments &arguments, Shared<Wide> &shared)
      : in_(arguments), shared_(shared) {}

  DEVICE void attend(const Work &work, int steps) {
    Output out;
    out.clear();
    if (kFollowed && group_ > 0)
      return follow(work, steps, out);
    Progress progress{
        RowScores(in_.batch, in_.options, in_.captured, work, line(0)), {}, work.keys.begin, steps};
    if (steps > 0) {
      shared_.exchange.queries.wait(q_at_);
      kOverlaps ? run_overlapped(progress, out) : run_in_order(progress, out);
    }
    RowResult results[2];
    FOR_UNROLLED (half, 2)
      results[half] =
          progress.softmax.finish(half, progress.rows.to_score(), progress.softmax.total(half),
                                  sink_of(in_, work, line(half)));
    if constexpr (kFollowed) {
      handover().write(handover_at_, {results[0].factor, results[1].factor});
      handover().send(handover_at_);
    }
    FOR_UNROLLED (half, 2)
      store_line<false>(in_, work, line(half), 0, out, half, results[half]);
  }

private:
  struct Progress {
    RowScores rows;
    TileSoftmax<Element> softmax;
    int key, steps_left;
    bool mixed = false;

    template <class... Earlier>
    DEVICE void weigh(Scores &scores, Weights &weights, Earlier &...earlier) {
      softmax.weigh(scores, rows.to_log2(), weights, earlier...);
    }
  };

  DEVICE void run_overlapped(Progress &progress, Output &out) {
    Weights weights;
    {
      Scores scores;
      start_scores(progress, scores);
      turns_.pass();
      finish_scores<0>(progress, scores);
      progress.weigh(scores, weights);
    }
#pragma unroll 1
    while (progress.steps_left > 0) {
      Scores scores;
      start_scores(progress, scores);
      start_values(out, weights);
      turns_.pass();
      finish_scores<1>(progress, scores);
      finish_values(out);
      progress.weigh(scores, weights, out);
    }
    start_values(out, weights);
    finish_values(out);
  }

  DEVICE void run_in_order(Progress &progress, Output &out) {
#pragma unroll 1
    do {
      Scores scores;
      Weights weights;
      start_scores(progress, scores);
      turns_.pass();
      finish_scores<0>(progress, scores);
      Accumulator<8> factors{{1.0f, 1.0f, 1.0f, 1.0f}};
      progress.weigh(scores, weights, out, factors);
      if constexpr (kFollowed)
        handover().write(handover_at_, {factors.at(0, 0), factors.at(1, 0)}, &weights);
      start_values(out, weights);
      // Only now, so that the follower's matmul is still running when the next Q K is issued.
      if constexpr (kFollowed)
        handover().send(handover_at_);
      finish_values(out);
    } while (progress.steps_left > 0);
  }

  DEVICE void follow(const Work &work, int steps, Output &out) {
#pragma unroll 1
    for (; steps > 0; --steps) {
      Weights weights;
      wait_for_stage(v_at_);
      const float2 factors = handover().receive(handover_at_, &weights);
      if (__any_sync(kAllLanes, factors.x != 1.0f || factors.y != 1.0f))
        out.scale_rows({factors.x, factors.y});
      start_values(out, weights, kChannels);
      finish_values(out);
    }
    const float2 factors = handover().receive(handover_at_);
    FOR_UNROLLED (half, 2)
      store_line<false>(in_, work, line(half), kChannels, out, half,
                        {half ? factors.y : factors.x});
  }

  DEVICE void wait_for_stage(Cursor<kStages> at) const {
    shared_.pipeline.wait(at);
    // The copies are ordinary writes, which their own threads do not wait for, and so cannot fence.
    fence_async_proxy();
  }

  DEVICE void start_scores(Progress &progress, Scores &scores) {
    Tiles &tiles = shared_.tiles;
    wait_for_stage(k_at_);
    progress.mixed = shared_.skip_to(k_at_, progress.key, progress.steps_left);
    turns_.take();
    start_matmul<Element, false>(scores, k_major(tiles.q(), first_row()),
                                 k_major(tiles.k[k_at_.stage()]));
    if constexpr (Config::kLatent)
      start_matmul<Element, true>(scores, k_major(tiles.q_latent()),
                                  k_major(tiles.v[k_at_.stage()]));
    k_at_.advance();
  }

  template <int kPending> DEVICE void finish_scores(Progress &progress, Scores &scores) {
    finish_matmuls<kPending>(scores);
    if (--progress.steps_left == 0) {
      shared_.exchange.queries.release(q_at_);
      q_at_.advance();
    }
    progress.rows.apply(scores, progress.key, progress.mixed);
    progress.key += kKeys;
  }

  DEVICE void start_values(Output &out, Weights &weights, int first_channel = 0) {
    start_matmul<Element, true>(out, weights,
                                mn_major(shared_.tiles.v[v_at_.stage()], first_channel / kChunk));
  }
  DEVICE void finish_values(Output &out) {
    finish_matmuls<0>(out);
    shared_.pipeline.release(v_at_);
    v_at_.advance();
  }

  DEVICE int first_row() const { return kFollowed ? 0 : group_ * kGroupRows; }
  DEVICE int line(int half) const { return first_row() + thread_row(half); }
  DEVICE Handover<Weights> &handover() const { return shared_.exchange.handover[0]; }

  const Arguments &in_;
  Shared<Wide> &shared_;
  const int group_ = uniform(threadIdx.x / kGroupThreads - 1);
  const Turns<kRows / kGroupRows> turns_{group_};
  Cursor<kStages> k_at_, v_at_;
  Cursor<1> q_at_, handover_at_;
};

extern "C" __global__
__launch_bounds__(Config::kThreads, Config::kBlocksPerUnit) void attnkit_attend(
    PARAMETER Batch batch, PARAMETER Sources sources, PARAMETER Options options,
    PARAMETER Schedule schedule, PARAMETER Results results, PARAMETER Captured captured,
    PARAMETER TensorMap k_map, PARAMETER TensorMap v_map, const CopiedKeys *copied) {
  run_block<Wide>({batch, sources, options, schedule, results, captured}, {&k_map, &v_map, copied});
}

extern "C" __global__ __launch_bounds__(kGroupThreads) void attnkit_widen_keys(
    PARAMETER Batch batch, PARAMETER Sources sources, PARAMETER WidenedKeys copy,
    PARAMETER TensorMap k_map, PARAMETER TensorMap v_map) {
  if constexpr (Config::kWidensAhead)
    KeyWidener(batch, sources, copy, k_map, v_map).run();
}

} // namespace attnkit
