// Hopper's kernel for 16-line tiles, for decoding: `WarpConsumer` behind the loading warpgroup.
#include "cuda/serving/attend.cuh"
#include "cuda/serving/warp_consumer.cuh"

namespace attnkit {

struct Narrow {
  using Tiles = Ring;
  struct Exchange : WarpExchange {
    DEVICE void init() {}
  };
  // The consumers read their own queries.
  struct QueryLoader {
    DEVICE void load(const Arguments &, Shared<Narrow> &, const Work &) {}
  };
  class Consumer;
};

class Narrow::Consumer {
public:
  DEVICE Consumer(const Arguments &arguments, Shared<Narrow> &shared)
      : warps_(arguments, shared.exchange), shared_(shared) {}

  DEVICE void attend(const Work &work, int steps) { warps_.attend(work, steps, *this); }

  DEVICE bool wait(int &key, int &steps_left) {
    shared_.pipeline.wait(at_);
    return shared_.skip_to(at_, key, steps_left);
  }
  DEVICE KeyTile &keys() const { return shared_.tiles.k[at_.stage()]; }
  DEVICE ValueTile &values() const { return shared_.tiles.v[at_.stage()]; }
  DEVICE void release() {
    shared_.pipeline.release(at_);
    at_.advance();
  }

private:
  WarpConsumer warps_;
  Shared<Narrow> &shared_;
  Cursor<kStages> at_;
};

extern "C" __global__
__launch_bounds__(Config::kThreads, Config::kBlocksPerUnit) void attnkit_attend(
    PARAMETER Batch batch, PARAMETER Sources sources, PARAMETER Options options,
    PARAMETER Schedule schedule, PARAMETER Results results, PARAMETER Captured captured) {
  run_block<Narrow>({batch, sources, options, schedule, results, captured});
}

} // namespace attnkit
