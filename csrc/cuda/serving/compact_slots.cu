// A warp for each token of a sparse MLA decode: see common/slot_lists.h.
#include "common/slot_lists.h"
#include "cuda/instructions.cuh"

namespace attnkit {

extern "C" __global__
__launch_bounds__(Config::kThreads) void attnkit_compact_slots(PARAMETER SlotLists lists) {
  const u32 token = blockIdx.x * (Config::kThreads / 32) + threadIdx.x / 32;
  if (token >= u32(lists.tokens))
    return;
  compact_slots<32>(lists, token, lane_index(), [](bool vote) {
    const u32 votes = __ballot_sync(kAllLanes, vote);
    return Tally{__popc(votes & ((1u << lane_index()) - 1)), __popc(votes)};
  });
}

} // namespace attnkit
