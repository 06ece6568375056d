// Every tile of a prefill widens the 8-bit keys that it reads, and the loading warps cannot keep up
// with that. So a kernel before it widens a long prefill's keys once, into a 16-bit copy. The copy
// has the bits that the loading warps would make, and they still widen any key that it lacks.
#pragma once
#include "cuda/hopper.cuh"
#include "cuda/serving/key_walk.cuh"
#include "cuda/serving/storage.cuh"

namespace attnkit {

// A block of one warpgroup. Every warp of every block works out the same plan.
// It reports bad page numbers, since the attention does not look up a key that has a copy.
class KeyWidener {
public:
  struct Tiles {
    KeyTile k;
    ValueTile v;
  };

  DEVICE KeyWidener(const Batch &batch, const Sources &sources, const WidenedKeys &copy,
                    const TensorMap &k_map, const TensorMap &v_map)
      : batch_(batch), sources_(sources), copy_(copy), k_map_(k_map), v_map_(v_map) {}

  DEVICE void run() {
#pragma unroll 1
    for (int first = 0; first < batch_.size; first += 32) {
      const int own = first + lane_index();
      CopiedKeys own_keys{};
      u32 chosen = __ballot_sync(kAllLanes, own < batch_.size && repays_a_copy(own));
#pragma unroll 1
      for (; chosen; chosen &= chosen - 1) {
        const int sequence = first + __ffs(chosen) - 1;
        const CopiedKeys copied = copy_sequence(sequence);
        if (sequence == own)
          own_keys = copied;
      }
      if (blockIdx.x == 0 && threadIdx.x < 32 && own < batch_.size)
        copy_.sequences[own] = own_keys;
    }
  }

private:
  DEVICE int q_len(int sequence) const {
    const Segments queries{batch_.q_offsets, batch_.size, batch_.tokens};
    return Config::kPacked ? queries.length(sequence + 1) : batch_.q_len;
  }

  DEVICE bool repays_a_copy(int sequence) const {
    const i64 readers = lesser<i64>(q_len(sequence), i64(batch_.left) + batch_.right + 1);
    return readers * Config::kGroup >= copy_.least_lines;
  }

  DEVICE CopiedKeys copy_sequence(int sequence) {
    Work work{};
    work.q_len = q_len(sequence);
    work.lines = {sequence, 0, 0, 0, work.q_len * Config::kGroup};
    find_keys(batch_, work);
    const int steps = lesser(work.steps, (copy_.rows - used_rows_) / Config::kKeys);
    const int first_row = used_rows_, items = steps * batch_.kv_heads;
#pragma unroll 1
    for (; next_item_ < items; next_item_ += gridDim.x) {
      const int step = next_item_ / batch_.kv_heads;
      copy_step(work.piece(step, step + 1, -1, false), next_item_ % batch_.kv_heads,
                first_row + step * Config::kKeys);
    }
    next_item_ -= items;
    used_rows_ += steps * Config::kKeys;
    return {work.keys.begin + steps * Config::kKeys, first_row - work.keys.begin};
  }

  DEVICE void copy_step(const Work &step, int head, int first_row) const {
    Tiles &tiles = dynamic_shared<Tiles>();
    const Captured none{}; // for a mask function, under which there is no copy
    KeyWalk(batch_, none, step, 1).next([&](StepInfo, const KeyPlace &key) {
      Storage storage;
      storage.start(tiles.k, tiles.v, sources_, key, head);
      wait_for_copies();
      storage.widen(tiles.k, tiles.v);
    });
    fence_async_proxy();
    __syncthreads();
    const auto store = [&](const auto &tile, const TensorMap &map) {
      FOR_UNROLLED (chunk, tile.kChunks)
        map.store(tile.chunks[chunk], chunk * kChunk, first_row, head, 0);
    };
    if (threadIdx.x == 0) {
      store(tiles.k, k_map_), store(tiles.v, v_map_);
      commit_bulk_stores();
      wait_until_bulk_sources_are_read();
    }
    __syncthreads();
  }

  const Batch &batch_;
  const Sources &sources_;
  const WidenedKeys &copy_;
  const TensorMap &k_map_, &v_map_;
  int used_rows_ = 0;
  int next_item_ = blockIdx.x; // a step of one KV head, counted from the present sequence's first
};

} // namespace attnkit
