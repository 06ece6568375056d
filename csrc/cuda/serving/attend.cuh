// Hopper's paged attention and MLA decode, around the `Form` of narrow.cu or wide.cu. The first
// warpgroup gathers keys through the block table, and its first warp also finds the work.
#pragma once
#include "cuda/pipeline.cuh"
#include "cuda/serving/block.cuh"
#include "cuda/serving/instructions.cuh"
#include "cuda/serving/page_boxes.cuh"

namespace attnkit {

constexpr int kConsumerWarps = Config::kThreads / 32 - 4;

// With two warpgroups multiplying, shared memory has no bandwidth left to widen keys in place.
constexpr bool kWidensInPassing = Storage::kWidens && !Config::kStoredScales && Config::kAligned &&
                                  !Hook::kMask && kConsumerWarps == 8 && !Config::kLatent;

template <class Form> struct Shared {
  Form::Tiles tiles;
  Form::Exchange exchange;
  BlockSchedule schedule;
  WorkQueue<Work> queue;
  Pipeline<kStages> pipeline;
  Spares<StepInfo, Hook::kMask ? kStages : 0> step_infos;

  // `skip_hidden_steps`, once a consumer has the stage.
  DEVICE bool skip_to(Cursor<kStages> at, int &key, int &steps_left) {
    if constexpr (!Hook::kMask)
      return false;
    return skip_hidden_steps(step_infos[at.stage()], key, steps_left);
  }
};

// Announces a stage once this thread's copies are done and, if need be, widened.
template <bool kWidens, class Widen> DEVICE void publish(Barrier &full, Widen widen) {
  if constexpr (kWidens) {
    wait_for_copies();
    widen();
    fence_async_proxy();
    full.arrive();
  } else {
    arrive_after_copies(full);
  }
}

// What wide.cu loads with the copy engine: `PageBoxes` of 16-bit pools, or whole tiles of the
// widened copy of 8-bit ones.
struct KeyMaps {
  const TensorMap *k, *v;
  const CopiedKeys *copied; // of each sequence, if there is such a copy
};

template <class Form> class Loader {
public:
  DEVICE Loader(const Arguments &arguments, KeyMaps maps, Shared<Form> &shared)
      : in_(arguments), maps_(maps), shared_(shared) {}

  DEVICE void load(const Work &work, int steps) {
    const Batch &batch = in_.batch;
    const int copied =
        Config::kWidensAhead && maps_.copied && steps > 0 ? load_copied(work, steps) : 0;
    u32 slot = work.start + work.keys.begin + copied * kKeys + own_key();
    steps -= copied;
    const u32 end = lane_index() < kWarpKeyCount ? work.start + work.keys.end : 0;
    const auto look_up = [&] {
      const int *row = batch.table + work.lines.sequence * batch.table_stride;
      return batch.table && steps > 0 && slot < end ? row[Entries::column(batch, slot)]
                                                    : work.lines.sequence;
    };
    ShownSteps<> shown(batch, in_.captured, work);
    const auto skip_hidden = [&] {
      if constexpr (Hook::kMask) {
        const int step = work.steps - steps, hidden = steps > 0 ? shown.next(step) - step : 0;
        slot += hidden * kKeys, steps -= hidden;
      }
    };
    skip_hidden();
    int entry = look_up();
#pragma unroll 1
    for (bool first = copied == 0; steps > 0; first = false) {
      const int page = Entries::page(batch, entry), offset = Entries::offset(batch, entry, slot);
      const StepInfo info{steps, Hook::kMask && shown.is_mixed(work.steps - steps)};
      bool present = slot < end;
      // A key that no line sees is not read: it may be NaN, and its page number anything.
      if constexpr (Hook::kMask)
        present = info.mixed ? shown.sees(slot - work.start, present) : present;
      const bool bad = present && u32(page) >= u32(batch.page_count);
      if (__builtin_expect(bad, false))
        report_fault(batch.faults, Entry::kBlockTable, work.lines.sequence, slot / batch.page_size);
      // A load returns after the copies that were started before it, so it must go ahead of them.
      slot += kKeys, --steps;
      skip_hidden();
      entry = look_up();
      const bool read = present && !bad;
      fill_stage(info, {read ? page : 0, offset, present, bad, read}, work.lines.kv_head);
      at_.advance();
      // The room for the queries comes free later than that for the first keys.
      if (first)
        queries_.load(in_, shared_, work);
    }
  }

private:
  // Loads the first steps from the widened copy, as far as it has all their keys. Returns how many.
  DEVICE int load_copied(const Work &work, int steps) {
    const CopiedKeys copy = maps_.copied[work.lines.sequence];
    const int keys = lesser(work.keys.end, copy.end) - work.keys.begin;
    const int count = uniform(clamp(keys / kKeys, 0, steps));
#pragma unroll 1
    for (int step = 0; step < count; ++step, at_.advance()) {
      Barrier &full = shared_.pipeline.acquire(at_);
      const bool loads = threadIdx.x == 0;
      full.arrive_expecting(loads ? sizeof(KeyTile) + sizeof(ValueTile) : 0);
      const int row = copy.row_of_key_0 + work.keys.begin + step * kKeys;
      const auto load_tile = [&](auto &tile, const TensorMap &map) {
        FOR_UNROLLED (chunk, tile.kChunks)
          map.load(tile.chunks[chunk], full, chunk * kChunk, row, work.lines.kv_head, 0);
      };
      if (loads) {
        load_tile(shared_.tiles.k[at_.stage()], *maps_.k);
        load_tile(shared_.tiles.v[at_.stage()], *maps_.v);
      }
      if (step == 0)
        queries_.load(in_, shared_, work);
    }
    return count;
  }

  DEVICE void fill_stage(const StepInfo &info, const KeyPlace &key, int head) {
    auto &k = shared_.tiles.k[at_.stage()];
    auto &v = shared_.tiles.v[at_.stage()];
    Barrier &full = shared_.pipeline.full[at_.stage()];
    const auto wait_for_room = [&] {
      shared_.pipeline.acquire(at_);
      if (Hook::kMask && threadIdx.x == 0) {
        shared_.step_infos[at_.stage()] = info;
        full.arrive();
      }
    };
    if constexpr (kWidensInPassing) {
      PlainStorage::widen_in_passing(k, v, in_.sources, key, head, wait_for_room);
      // The consumers make the fence.
      return full.arrive();
    }
    wait_for_room();
    if (Config::kPageBoxes && PageBoxes::hold(key))
      return PageBoxes{maps_.k, maps_.v}.load(k, v, key, head, full);
    Storage storage;
    storage.start(k, v, in_.sources, key, head);
    publish<Storage::kWidens>(full, [&] { storage.widen(k, v); });
  }

  const Arguments &in_;
  const KeyMaps maps_;
  Shared<Form> &shared_;
  Form::QueryLoader queries_;
  Cursor<kStages> at_;
};

template <class Form>
DEVICE void produce(const Arguments &in, KeyMaps maps, Shared<Form> &shared, bool schedules) {
  Loader<Form> loader(in, maps, shared);
  if (schedules) {
    Cursor<2> at;
    shared.schedule.for_each(in.batch, in.schedule, in.results.merge_tasks, [&](const Work &work) {
      loader.load(shared.queue.push(at, work), work.steps);
    });
    shared.queue.close(at);
  } else {
    shared.queue.drain([&](const Work &work, int steps) { loader.load(work, steps); });
  }
  wait_for_copies();
}

template <class Form> DEVICE void run_block(const Arguments &in, KeyMaps maps = {}) {
  static_assert(sizeof(Shared<Form>) <= Config::kSharedBytes);
  constexpr int kGroups = kConsumerWarps / 4;
  constexpr int kKept = kWidensInPassing                                   ? 88
                        : kGroups == 1 || Hook::kMask || !Config::kAligned ? 72
                                                                           : 56;
  using Split = Registers<kGroups, kKept, Config::kBlocksPerUnit>;
  Shared<Form> &shared = dynamic_shared<Shared<Form>>();
  if (Config::kPacked && !fill_padding(in.batch, in.results))
    return;
  if (threadIdx.x == Config::kThreads - 1) {
    shared.queue.pipeline.init(1, 3 + kConsumerWarps);
    shared.pipeline.init(kGroupThreads + Hook::kMask, kConsumerWarps);
    shared.exchange.init();
  }
  shared.schedule.plan(in.batch, in.schedule, in.results.merge_tasks);
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    Split::give();
    produce(in, maps, shared, warp == 0);
  } else {
    Split::take();
    typename Form::Consumer consumer(in, shared);
    shared.queue.drain([&](const Work &work, int steps) { consumer.attend(work, steps); });
  }
}

} // namespace attnkit
