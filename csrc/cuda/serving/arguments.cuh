// What the host passes to the paged kernels. backends/cuda/serving/arguments.py packs these.
#pragma once
#include "common/scores.h"
#include "cuda/head_scales.cuh"
#include "cuda/serving/optional.cuh"

namespace attnkit {

// Where the sequences are. Nothing that these pointers lead to has been checked. Without a
// table and lengths, sequence b is `capacity` keys of page b.
struct Batch {
  const int *q_offsets, *kv_starts, *kv_lengths, *prefix_ranges, *table;
  u64 *faults; // where a bad entry is reported
  i64 table_stride;
  int size, tokens, kv_heads;
  int q_len;    // of every sequence, unless they are packed
  int capacity; // of a row of the table, in keys
  int page_count, page_size, range_count;
  int left, right;
  int qq_size; // of the bias among the new tokens
  // A packed batch may take two launches. One has `only_short`, and takes the sequences of up to
  // `short_q_len` queries, each as one tile. The other takes the rest.
  int short_q_len, only_short;
};

// A (page, offset, head, channel) or (token, -, head, channel) tensor. Strides are in bytes.
struct Source {
  const u8 *data;
  i64 outer_stride, offset_stride, head_stride;

  DEVICE const u8 *at(int outer, int offset, int head) const {
    return data + outer * outer_stride + offset * offset_stride + head * head_stride;
  }
};

// In MLA `q` and `k` are the rope parts, `v` is the latent cache, and q_latent . v joins the score.
struct PlainSources {
  Source q, q_latent, k, v;
};
// For a cache that stores scales beside its keys.
struct ScaledSources {
  Source q, q_latent, k, v, k_scales, v_scales;
};
using Sources = Select<Config::kStoredScales, ScaledSources, PlainSources>;

struct Options {
  HeadTable slopes;
  HeadScales scales;
  const float *sinks, *qq_bias;
  ScoreScale scale;
};

// A tile's rows. Line n of a sequence and KV head is head n % group of the query n / group.
struct Lines {
  int sequence, first_token, kv_head;
  int first, count;
};

// Tells the merge of a tile that was cut into `pieces`: fewer than two leave it nothing to do.
struct MergeTask {
  int pieces;
  int first_slot, second_slot, slot_stride;
  Lines lines;

  DEVICE int slot(int piece) const {
    return piece == 0 ? first_slot : second_slot + (piece - 1) * slot_stride;
  }
};

struct Results {
  u16 *out;
  float *lse;
  i64 token_stride, head_stride;
  float *piece_outs;     // slots of `piece_rows` rows
  float2 *piece_weights; // each row's `RowResult::max` and `sum`
  MergeTask *merge_tasks;
  int piece_rows, task_count;
};

// A job is a tile of lines. There are `tiles` for each KV head, some of them idle when packed.
struct Schedule {
  int *counter; // starts at 0. Without one, each block has a single item
  int tiles;
  int columns;     // stream-K: blocks that go through the same sequences side by side
  int most_pieces; // from here on, the `tiles` schedule's cuts
  int least_steps; // in a piece but the last
  int longest;     // a sequence with more queries is not cut
  int short_tiles; // if not 0, the most tiles of a sequence that is cut. Only those have slots
  int turns;       // items of a job, which take its pieces in turn. It changes no result's bits
};

// What widened_keys.cuh has copied of a sequence: the keys before `end` that any query sees.
struct CopiedKeys {
  int end, row_of_key_0;
};

// The copy is one page of `rows` keys. Sequences take its rows in their order, until it is full.
struct WidenedKeys {
  CopiedKeys *sequences;
  int rows;        // a multiple of a step's keys
  int least_lines; // that must read a sequence's keys for it to be copied
};

} // namespace attnkit
