// Paged attention and MLA decode, around the `Form` of narrow.cu or wide.cu. The first warpgroup
// gathers keys through the block table, and its first warp also finds the work.
#pragma once
#include "cuda/serving/schedules.cuh"
#include "cuda/serving/stages.cuh"

namespace attnkit {

template <bool kStreamK> struct ScheduleOf {
  using Type = TileSchedule;
};
template <> struct ScheduleOf<true> {
  using Type = StreamSchedule;
};

template <class Form> struct Shared {
  Form::Tiles tiles;
  Form::Exchange exchange;
  ScheduleOf<Config::kStreamK>::Type schedule;
  WorkQueue<Work> queue;
  Pipeline<kStages> pipeline;
};

template <class Form> class Loader {
  using Keys = Form::Tiles::KeyGather;
  using Values = Form::Tiles::ValueGather;

public:
  DEVICE Loader(const Arguments &arguments, Shared<Form> &shared)
      : in_(arguments), shared_(shared) {}

  DEVICE void load(const Work &work, int steps) {
    const Batch &batch = in_.batch;
    u32 slot = work.start + work.keys.begin + Keys::own_row();
    const u32 end = lane_index() < Keys::kWarpRows ? work.start + work.keys.end : 0;
    const auto look_up = [&] {
      const int *row = batch.table + work.lines.sequence * batch.table_stride;
      return batch.table && steps > 0 && slot < end ? row[slot / batch.page_size]
                                                    : work.lines.sequence;
    };
    int entry = look_up();
#pragma unroll 1
    for (bool first = true; steps > 0; first = false) {
      const int page = clamp(entry, 0, batch.page_count - 1), offset = slot % batch.page_size;
      const bool present = slot < end;
      // A load returns after the copies that were started before it, so it must go ahead of them.
      slot += kKeys, --steps;
      entry = look_up();
      auto &k = shared_.tiles.k[at_.stage()];
      auto &v = shared_.tiles.v[at_.stage()];
      Barrier &full = shared_.pipeline.acquire(at_);
      Keys::start(k, in_.sources.k.at(page, offset, work.lines.kv_head), present);
      Values::start(v, in_.sources.v.at(page, offset, work.lines.kv_head), present);
      publish<Keys::kWidens>(full, [&] { Keys::widen(k), Values::widen(v); });
      at_.advance();
      // The room for the queries comes free later than that for the first keys.
      if (first)
        queries_.load(in_, shared_, work);
    }
  }

private:
  const Arguments &in_;
  Shared<Form> &shared_;
  Form::QueryLoader queries_;
  Cursor<kStages> at_;
};

template <class Form>
DEVICE void produce(const Arguments &in, Shared<Form> &shared, bool schedules) {
  Loader<Form> loader(in, shared);
  if (schedules) {
    Cursor<2> at;
    shared.schedule.for_each(in.batch, in.schedule, in.results.notes, [&](const Work &work) {
      loader.load(shared.queue.push(at, work), work.steps);
    });
    shared.queue.close(at);
  } else {
    shared.queue.drain([&](const Work &work, int steps) { loader.load(work, steps); });
  }
  wait_for_copies();
}

template <class Form> DEVICE void run_block(const Arguments &in) {
  static_assert(sizeof(Shared<Form>) <= Config::kSharedBytes);
  constexpr int kGroups = kConsumerWarps / 4;
  using Split = Registers<kGroups, kGroups == 1 ? 72 : 56, Config::kBlocksPerUnit>;
  Shared<Form> &shared = dynamic_shared<Shared<Form>>();
  if (threadIdx.x == Config::kThreads - 1) {
    shared.queue.pipeline.init(1, 3 + kConsumerWarps);
    shared.pipeline.init(kGroupThreads, kConsumerWarps);
    shared.exchange.init();
  }
  shared.schedule.plan(in.batch, in.schedule, in.results.notes);
  __syncthreads();
  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    Split::give();
    produce(in, shared, warp == 0);
  } else {
    Split::take();
    typename Form::Consumer consumer(in, shared);
    shared.queue.drain([&](const Work &work, int steps) { consumer.attend(work, steps); });
  }
}

} // namespace attnkit
