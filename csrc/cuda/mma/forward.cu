// The forward pass on mma.sync. Blocks that share a compute unit cover each other's softmax.
//
// With two stages, the next K and V load during a whole step, which has one barrier. With one, V
// loads during Q K and the softmax, the next K during P V, and a step has two barriers.
#include "cuda/forward_tile.cuh"
#include "cuda/mma/matmuls.cuh"

namespace attnkit {

using Queries = OwnRows<Config::kHeadDim, Config::kHeadWidth, Config::kHoldsRows>;
using KeyTile = SharedTile<kStreamed, Config::kHeadDim>;
using ValueTile = SharedTile<kStreamed, Config::kValueDim>;

struct Job {
  Work work;
  SourceRows keys, values;
};

// The queries' room follows it, and then the Job.
struct Shared {
  KeyTile k[kStages];
  ValueTile v[kStages];
};
static_assert(sizeof(Shared) + Queries::kSharedBytes + sizeof(Job) <= Config::kSharedBytes);

class Block {
public:
  DEVICE Block(const Arguments &arguments, Shared &shared, const Job &job)
      : in_(arguments), shared_(shared), job_(job), work_(job.work), queries_(&shared + 1) {}

  DEVICE void run() {
    FOR_UNROLLED (i, kTiles)
      out_[i].clear();
    StepWalk walk(work_, in_.mask_tiles, work_.head, work_.head + 1);
    const Step first = walk.next();
    if (walk.is_real(first))
      attend(walk, first);
    FOR_UNROLLED (i, kTiles)
      rows_.store(work_, work_.head, group_of(i), softmax_[i], out_[i]);
  }

private:
  DEVICE void attend(StepWalk &walk, Step step) {
    const SourceRows &keys = job_.keys, &values = job_.values;
    TileCopy<KeyTile, Config::kHeadWidth> k_copy;
    TileCopy<ValueTile, Config::kValueWidth> v_copy;
    k_copy.start(shared_.k[0], keys, step.first);
    queries_.load(rows_of<false>(in_.q, work_, work_.head), work_.first);
    if constexpr (kStages == 2)
      v_copy.start(shared_.v[0], values, step.first);
#pragma unroll 1
    for (u32 stage = 0; walk.is_real(step); stage ^= kStages - 1) {
      Step next;
      PerTile<ScoreFragments> weights;
      if constexpr (kStages == 2) {
        next = walk.next();
        complete(k_copy, v_copy);
        k_copy.start(shared_.k[stage ^ 1], keys, next.first);
        v_copy.start(shared_.v[stage ^ 1], values, next.first);
        weigh(step, shared_.k[stage], weights);
      } else {
        complete(k_copy);
        v_copy.start(shared_.v[0], values, step.first);
        weigh(step, shared_.k[0], weights);
        next = walk.next();
        complete(v_copy);
        k_copy.start(shared_.k[0], keys, next.first);
      }
      multiply<kStreamed>([&](int i) -> auto & { return out_[i]; },
                          held_operand([&](int i) -> auto & { return weights[i]; }),
                          operand<Side::kRight, true>(shared_.v[stage]));
      step = next;
    }
    wait_for_copies();
  }

  // After this, all warps see these tiles, and none is still reading an earlier one.
  template <class... Copies> DEVICE static void complete(const Copies &...copies) {
    (copies.finish(), ...);
    wait_for_copies(), __syncthreads();
  }

  DEVICE void weigh(Step step, const KeyTile &keys, PerTile<ScoreFragments> &weights) {
    write_step(step, step, work_, in_.scoring);
    auto tiles = per_tile([&](int i) {
      return TileScores(in_.scoring, in_.mask, in_.mask_tiles, in_.captured, work_, step,
                        group_of(i));
    });
    PerTile<ScoreTile> scores;
    queries_.dot(keys, scores);
    FOR_UNROLLED (i, kTiles) {
      rows_.score(tiles[i], scores[i]);
      rows_.make_weights(tiles[i], softmax_[i], scores[i], weights[i], out_[i]);
    }
  }

  // Only FP8 has scales.
  static_assert(!Config::kScales);
  const Arguments &in_;
  const ForwardTile rows_{in_, 1.0f};
  Shared &shared_;
  const Job &job_;
  const Work &work_;
  Queries queries_;
  PerTile<ForwardTile::Softmax> softmax_;
  PerTile<ForwardTile::Output> out_;
};

extern "C" __global__ __launch_bounds__(kThreads, Config::kBlocksPerUnit) void attnkit_forward(
    PARAMETER Source q, PARAMETER Source k, PARAMETER Source v, PARAMETER Shape shape,
    PARAMETER Schedule schedule, PARAMETER Scoring scoring, PARAMETER HeadScales scales,
    PARAMETER Mask mask, PARAMETER MaskTiles mask_tiles, PARAMETER Captured captured,
    PARAMETER Rows out, float *lse, const float *key_norms, u64 *faults) {
  const Arguments arguments{q,    k,          v,        shape, schedule, scoring,  scales,
                            mask, mask_tiles, captured, out,   lse,      key_norms};
  if (Config::kPacked && has_bad_offsets(shape, faults))
    return arguments.fill_results_with_nan();
  const auto run = [&](const Work &work) {
    Shared &shared = dynamic_shared<Shared>();
    const int kv_head = kv_head_of(work, shape);
    const Job job{work, rows_of<true>(k, work, kv_head), rows_of<true>(v, work, kv_head)};
    u8 *room = reinterpret_cast<u8 *>(&shared + 1) + Queries::kSharedBytes;
    Block(arguments, shared, keep(job, room)).run();
  };
  visit_work(shape, schedule, blockIdx.x, false, run);
}

} // namespace attnkit
