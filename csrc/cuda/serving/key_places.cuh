// Where a piece of work's keys are. Each loading lane follows one key of every step.
#pragma once
#include "cuda/instructions.cuh"
#include "cuda/serving/arguments.cuh"

namespace attnkit {

// The two things that a table's entries can be. `slot` counts a sequence's keys.
struct PageNumbers {
  DEVICE static u32 column(const Batch &batch, u32 slot) { return slot / batch.page_size; }
  DEVICE static int page(const Batch &, int entry) { return entry; }
  DEVICE static int offset(const Batch &batch, int, u32 slot) { return slot % batch.page_size; }
};
// Sparse attention: an entry is `page * page_size + offset` of one key.
struct SlotNumbers {
  DEVICE static u32 column(const Batch &, u32 slot) { return slot; }
  DEVICE static int page(const Batch &batch, int entry) { return u32(entry) / batch.page_size; }
  DEVICE static int offset(const Batch &batch, int entry, u32) {
    return u32(entry) % batch.page_size;
  }
};

using Entries = Select<Config::kListsSlots, SlotNumbers, PageNumbers>;

// Each of the four loading warps has a quarter of a step's keys, in its first lanes.
constexpr int kWarpKeyCount = Config::kKeys / 4;
DEVICE int own_key() { return threadIdx.x / 32 * kWarpKeyCount + lane_index(); }

struct KeyPlace {
  int page, offset;
  bool present; // whether some line sees the key. If not, it may be NaN and its page anything
  bool bad;     // whether it is present, and its page is none of the pool's
  bool read;    // whether it is present and not bad. If not, `page` is 0
};

} // namespace attnkit
