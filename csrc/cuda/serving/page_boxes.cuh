// Loads keys with the copy engine (TMA), which takes far fewer instructions than a `Gather`. A box
// is a run of 16 keys in one page. A warp whose keys are not all in such runs has to gather them.
#pragma once
#include "cuda/hopper.cuh"
#include "cuda/serving/storage.cuh"

namespace attnkit {

struct PageBoxes {
  static constexpr int kBoxKeys = 16;

  // Whether all of the warp's keys are to be read, and lie in whole boxes.
  DEVICE static bool hold(const KeyPlace &key) {
    const bool in_place = key.read && key.offset % kBoxKeys == lane_index() % kBoxKeys;
    return __all_sync(kAllLanes, in_place || lane_index() >= kWarpKeyCount);
  }

  // Each lane arrives at `full` once, as it would after its own copies.
  DEVICE void load(KeyTile &k, ValueTile &v, const KeyPlace &key, int head, Barrier &full) const {
    full.arrive_expecting(elect_one() ? kWarpKeyCount * 128 * (k.kChunks + v.kChunks) : 0);
    const int first = uniform(threadIdx.x / 32) * kWarpKeyCount, same_head = uniform(head);
    FOR_UNROLLED (box, kWarpKeyCount / kBoxKeys) {
      const int page = __shfl_sync(kAllLanes, key.page, box * kBoxKeys);
      const int offset = __shfl_sync(kAllLanes, key.offset, box * kBoxKeys);
      const auto load_box = [&](auto &tile, const TensorMap &map) {
        FOR_UNROLLED (chunk, tile.kChunks)
          map.load(tile.chunks[chunk] + (first + box * kBoxKeys) * 128, full, chunk * kChunk,
                   offset, same_head, page);
      };
      if (elect_one())
        load_box(k, *k_map), load_box(v, *v_map);
    }
  }

  const TensorMap *k_map, *v_map; // of the pools, with Config::kPageBoxes
};

} // namespace attnkit
