// From the lengths on the GPU to a tile of lines and the keys that they see.
#pragma once
#include "common/band.h"
#include "common/faults.h"
#include "common/segments.h"
#include "cuda/serving/arguments.cuh"

namespace attnkit {

struct Span {
  int begin, end;
};

// A job, or a piece of one.
struct Work {
  int steps;   // tiles of keys. Negative when the block is done
  Lines lines; // none in an idle job
  int q_len, kv_len;
  int start;   // the slot of key 0
  Span keys;   // the first step starts at `begin`, wherever in a page that is
  int slot;    // for a piece's result. Negative for a whole job
  bool leads;  // the first piece takes the sinks
  bool faulty; // by its sequence's lengths. It then sees no key, and gives NaN

  DEVICE int position(int query) const { return query + kv_len - q_len; }

  // The keys that the queries from `first` to `last` see between them.
  DEVICE Span span(const Batch &batch, int first, int last) const {
    const Band band{q_len, kv_len, position(0), batch.left, batch.right};
    Span span{band.key_begin(first), band.key_end(last)};
    if constexpr (Config::kPrefixRanges) {
      // A query's window and each range that applies to it hold its position: they leave no gap.
      const int *range = batch.prefix_ranges + 2 * i64(lines.sequence) * batch.range_count;
#pragma unroll 1
      for (int left = batch.range_count; left > 0; --left, range += 2) {
        const int low = range[0], high = range[1];
        if (low < high && low <= position(last) && high >= position(first))
          span = {lesser(span.begin, greater(low, 0)),
                  greater(span.end, lesser(high, kv_len - 1) + 1)};
      }
    }
    return span;
  }

  DEVICE Work piece(int first_step, int last_step, int slot, bool leads) const {
    Work piece = *this;
    piece.steps = last_step - first_step;
    piece.keys.begin += first_step * Config::kKeys;
    piece.slot = slot;
    piece.leads = leads;
    return piece;
  }
};

// Fills in the rest of a job that has its lines and `q_len`.
DEVICE void find_keys(const Batch &batch, Work &work) {
  const Lines &lines = work.lines;
  const u32 end = batch.kv_lengths ? batch.kv_lengths[lines.sequence] : batch.capacity;
  const u32 start = Config::kKvStarts ? batch.kv_starts[lines.sequence] : 0;
  const bool too_long = end > u32(batch.capacity), late = Config::kKvStarts && start > end;
  work.faulty = too_long || late || (Config::kQqBias && work.q_len > batch.qq_size);
  if (__builtin_expect(work.faulty, false)) {
    const Entry entry = too_long ? Entry::kKvLengths : late ? Entry::kKvStarts : Entry::kQqBias;
    report_fault(batch.faults, entry, lines.sequence);
    return;
  }
  work.start = start;
  work.kv_len = end - start;
  work.keys = work.span(batch, lines.first / Config::kGroup,
                        (lines.first + lines.count - 1) / Config::kGroup);
  work.steps = ceil_div(greater(work.keys.end - work.keys.begin, 0), Config::kKeys);
}

// The whole job of one of a KV head's tiles.
DEVICE Work locate(const Batch &batch, u32 tile, int kv_head) {
  Work work{};
  Lines &lines = work.lines;
  if constexpr (Config::kPacked) {
    const Segments queries{batch.q_offsets, batch.size, batch.tokens, Config::kGroup};
    const int segment = batch.only_short ? tile + 1 : queries.segment_of_slot(tile, Config::kRows);
    if (!queries.is_sequence(segment))
      return work;
    const int index = batch.only_short ? 0 : tile - queries.first_slot(segment, Config::kRows);
    lines = {segment - 1, queries.start(segment), kv_head, index * Config::kRows};
    const int q_len = queries.length(segment);
    work.q_len = (q_len <= batch.short_q_len) == bool(batch.only_short) ? q_len : 0;
  } else {
    const u32 each = ceil_div(batch.q_len * Config::kGroup, Config::kRows);
    const int sequence = tile / each, index = tile % each;
    lines = {sequence, sequence * batch.q_len, kv_head, index * Config::kRows};
    work.q_len = batch.q_len;
  }
  lines.count = clamp(work.q_len * Config::kGroup - lines.first, 0, Config::kRows);
  if (lines.count > 0)
    find_keys(batch, work);
  return work;
}

} // namespace attnkit
