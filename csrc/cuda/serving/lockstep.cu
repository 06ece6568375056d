// Paged attention and MLA decode on the chips before and after Hopper, which cannot move registers
// from loading warps to multiplying ones. So the same four warps do both, a stage at a time.
#include "cuda/serving/block.cuh"
#include "cuda/serving/key_walk.cuh"
#include "cuda/serving/warp_consumer.cuh"

namespace attnkit {

struct Shared {
  Ring tiles;
  WarpExchange exchange;
  BlockSchedule schedule;
  Work work;
  Spares<StepInfo, Hook::kMask ? kStages : 0> step_infos;
};

// The stages of one piece of work. All but the one in use are being filled.
class Stages {
  // `Storage` has room for the scales of one stage.
  static_assert(!Config::kStoredScales || kStages <= 2);

public:
  DEVICE Stages(const Arguments &in, Shared &shared)
      : in_(in), shared_(shared), walk_(in.batch, in.captured, shared.work, shared.work.steps) {
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage)
      fill(stage);
  }

  DEVICE bool wait(int &key, int &steps_left) {
    if constexpr (kStages == 1) {
      __syncthreads();
      fill(0);
    }
    wait_for_copy_groups<(kStages > 1 ? kStages - 2 : 0)>();
    storage_.widen(keys(), values());
    // Now all have finished with the stage before this one, too.
    __syncthreads();
    if constexpr (kStages > 1)
      fill((stage_ ? stage_ : kStages) - 1);
    return Hook::kMask && skip_hidden_steps(shared_.step_infos[stage_], key, steps_left);
  }
  DEVICE KeyTile &keys() const { return shared_.tiles.k[stage_]; }
  DEVICE ValueTile &values() const { return shared_.tiles.v[stage_]; }
  DEVICE void release() { stage_ = stage_ == kStages - 1 ? 0 : stage_ + 1; }

private:
  DEVICE void fill(int stage) {
    if (walk_.has_next())
      walk_.next([&](const StepInfo &info, const KeyPlace &key) {
        if (Hook::kMask && threadIdx.x == 0)
          shared_.step_infos[stage] = info;
        storage_.start(shared_.tiles.k[stage], shared_.tiles.v[stage], in_.sources, key,
                       shared_.work.lines.kv_head);
      });
    commit_copies();
  }

  const Arguments &in_;
  Shared &shared_;
  KeyWalk walk_;
  Storage storage_;
  u32 stage_ = 0;
};

extern "C" __global__
__launch_bounds__(Config::kThreads, Config::kBlocksPerUnit) void attnkit_attend(
    PARAMETER Batch batch, PARAMETER Sources sources, PARAMETER Options options,
    PARAMETER Schedule schedule, PARAMETER Results results, PARAMETER Captured captured) {
  static_assert(sizeof(Shared) <= Config::kSharedBytes && Config::kThreads == kGroupThreads);
  const Arguments in{batch, sources, options, schedule, results, captured};
  Shared &shared = dynamic_shared<Shared>();
  if (Config::kPacked && !fill_padding(batch, results))
    return;
  shared.schedule.plan(batch, schedule, results.merge_tasks);
  __syncthreads();
  WarpConsumer consumer(in, shared.exchange);
  shared.schedule.for_each(batch, schedule, results.merge_tasks, [&](const Work &work) {
    // Shared memory holds the work, since registers are dearer than the rare look-up.
    if (threadIdx.x == 0)
      shared.work = work;
    __syncthreads();
    Stages stages(in, shared);
    consumer.attend(shared.work, uniform(shared.work.steps), stages);
    __syncthreads();
  });
}

} // namespace attnkit
