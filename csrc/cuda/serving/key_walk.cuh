// Finds a piece of work's keys one step at a time, for warps that do more between two steps.
// Hopper's loading warps do the same in one loop, in attend.cuh.
#pragma once
#include "cuda/serving/key_places.cuh"
#include "cuda/serving/shown_steps.cuh"

namespace attnkit {

// Goes through the steps that a mask function leaves. Whole warps call all of this.
class KeyWalk {
public:
  DEVICE KeyWalk(const Batch &batch, const Captured &captured, const Work &work, int steps)
      : batch_(batch), work_(work), steps_(steps), slot_(work.start + work.keys.begin + own_key()),
        end_(lane_index() < kWarpKeyCount ? work.start + work.keys.end : 0),
        shown_(batch, captured, work) {
    skip_hidden();
    entry_ = look_up();
  }

  DEVICE bool has_next() const { return steps_ > 0; }

  // Calls `visit(info, key)` for the next step.
  template <class Visit> DEVICE void next(Visit visit) {
    const int page = Entries::page(batch_, entry_), offset = Entries::offset(batch_, entry_, slot_);
    const StepInfo info{steps_, Hook::kMask && shown_.is_mixed(work_.steps - steps_)};
    bool present = slot_ < end_;
    if constexpr (Hook::kMask)
      present = info.mixed ? shown_.sees(slot_ - work_.start, present) : present;
    const bool bad = present && u32(page) >= u32(batch_.page_count);
    if (__builtin_expect(bad, false))
      report_fault(batch_.faults, Entry::kBlockTable, work_.lines.sequence,
                   Entries::column(batch_, slot_));
    // A load returns after the copies that were started before it, so it must go ahead of them.
    slot_ += Config::kKeys, --steps_;
    skip_hidden();
    entry_ = look_up();
    visit(info, KeyPlace{present && !bad ? page : 0, offset, present, bad, present && !bad});
  }

private:
  DEVICE int look_up() const {
    const int *row = batch_.table + work_.lines.sequence * batch_.table_stride;
    return batch_.table && steps_ > 0 && slot_ < end_ ? row[Entries::column(batch_, slot_)]
                                                      : work_.lines.sequence;
  }
  DEVICE void skip_hidden() {
    if constexpr (Hook::kMask) {
      const int step = work_.steps - steps_, hidden = steps_ > 0 ? shown_.next(step) - step : 0;
      slot_ += hidden * Config::kKeys, steps_ -= hidden;
    }
  }

  const Batch &batch_;
  const Work &work_;
  int steps_;
  u32 slot_;
  const u32 end_;
  ShownSteps<> shown_;
  int entry_;
};

} // namespace attnkit
