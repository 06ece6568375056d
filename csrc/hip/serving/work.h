// The arguments of the kernel over a paged cache, and which rows and keys a workgroup takes.
#pragma once
#include "common/scores.h"
#include "hip/batch.h"
#include "hip/serving/variant.h"
#include "hip/tensor.h"

namespace attnkit {

// (page, slot, head, channel), with strides in bytes.
struct Pool {
  const u8 *data;
  i64 page_stride, slot_stride, head_stride;
};

struct Cache {
  Pool first, second;
  Pool first_scales, second_scales; // only with kStoredScales
  const int *table;
  i64 table_stride;
  const int *lengths, *starts; // the second may be null
  int pages, capacity;         // in the pools; of a row of the table, in slots
};

struct Paged {
  Batch batch;
  Cache cache;
  Tokens<const Input> q, q_rope;
  Results<Output> results;
  u32 slots, kv_heads;
  u32 least_tiles; // in a split
  int left, right;
  const int *ranges;
  int range_count;

  ScoreScale scale;
  Table slopes, q_scale, k_scale, v_scale; // the last three may be null
  const float *qq_bias;
  int qq_size;
  Captured captured;

  DEVICE void report(Entry entry, u32 row, u32 column = 0) const {
    report_fault(batch.offsets.note, entry, row, column);
  }
};

struct Keys {
  int begin, end;
};

struct Row {
  int token, head;
  bool exists; // a row past the end stands in for the last one
};

struct Work {
  QueryTile queries;
  int kv_head, split;
  int start, kv_len; // key 0 is in slot `start`
  int splits;        // among which these rows' keys are divided
  Keys keys;         // of this split
  Keys common;       // to all rows
  bool faulty;       // an index is bad, so there are no keys and the results are NaN

  // The hardware sends consecutive workgroups to different chiplets. The KV head varies fastest, so
  // that one head's workgroups share a chiplet and its cache. The split varies slowest, because
  // short sequences leave the later splits idle.
  DEVICE explicit Work(const Paged &p) {
    const u32 rest = workgroup_index() / p.kv_heads;
    kv_head = workgroup_index() % p.kv_heads;
    split = rest / p.slots;
    // Under a causal mask the last queries have the most to do.
    queries = p.batch.tile_in_slot(p.slots - 1 - rest % p.slots, kRows, kGroup);
    splits = 0;
    if (queries.tile >= 0 && u32(queries.tile) * kRows < queries.length * kGroup)
      divide_keys(p);
  }

  DEVICE bool is_idle() const { return split >= splits; }
  DEVICE int offset() const { return kv_len - queries.length; }

  DEVICE Pair pair(int head, int token, int key) const {
    return {queries.sequence, head, token, token + offset(), key};
  }

  DEVICE Row row(u32 index) const {
    const u32 wanted = queries.tile * kRows + index;
    const u32 line = lesser(wanted, queries.length * kGroup - 1);
    return {int(line / kGroup), int(kv_head * kGroup + line % kGroup), line == wanted};
  }

  // The keys that a token sees. Its window and each prefix range that applies to it contain the
  // token's own position, so their union is one interval. Neither end of that interval ever falls
  // from one token to the next.
  DEVICE Keys seen_by(const Paged &p, int token) const {
    const int position = token + offset();
    int first = position - p.left, last = position + p.right;
    const int *range = p.ranges + i64(queries.sequence) * p.range_count * 2;
    _Pragma("nounroll") for (int i = 0; i < p.range_count; i++, range += 2) {
      const int low = range[0], high = range[1];
      if (low < high && low <= position && position <= high) {
        first = lesser(first, low);
        last = greater(last, high);
      }
    }
    return {clamp(first, 0, kv_len), clamp(last, -1, kv_len - 1) + 1};
  }

private:
  DEVICE void divide_keys(const Paged &p) {
    const u32 end = queries.in_sequence ? p.cache.lengths[queries.sequence] : 0;
    start = p.cache.starts && queries.in_sequence ? p.cache.starts[queries.sequence] : 0;
    const bool bad_length = end > p.cache.capacity, bad_start = u32(start) > end;
    const bool bad_bias = kQqBias && queries.in_sequence && queries.length > p.qq_size;
    faulty = queries.faulty || bad_length || bad_start || bad_bias;
    if (unlikely(faulty) && !queries.faulty)
      p.report(bad_length  ? Entry::kKvLengths
               : bad_start ? Entry::kKvStarts
                           : Entry::kQqBias,
               queries.sequence);
    kv_len = faulty ? 0 : end - start;
    const Keys top = seen_by(p, row(0).token), bottom = seen_by(p, row(kRows - 1).token);
    common = {bottom.begin, top.end};
    const u32 tiles = ceil_div(greater(bottom.end - top.begin, 0), kKeys);
    const u32 most = p.results.parts.may_split(queries) ? p.results.parts.splits : 1;
    const u32 share = greater((tiles + most - 1) / most, p.least_tiles);
    splits = greater((tiles + share - 1) / share, 1u);
    keys.begin = top.begin + split * share * kKeys;
    keys.end = lesser<int>(keys.begin + share * kKeys, bottom.end);
  }
};

} // namespace attnkit
