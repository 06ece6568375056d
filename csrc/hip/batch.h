// The sequences of a call and where its results go, as merge.hip and the paged kernel see them.
#pragma once
#include "common/segments.h"
#include "common/softmax.h"
#include "hip/mfma.h"
#include "hip/offsets.h"

namespace attnkit {

// (sequence, token, head, channel), with strides in elements. If packed, the first stride is 0.
template <class T> struct Tokens {
  T *data;
  i64 sequence_stride, token_stride, head_stride;

  DEVICE T *at(int sequence, int token, int head) const {
    return data + (sequence * sequence_stride + token * token_stride + head * head_stride);
  }
};

// A tile of one sequence's queries.
struct QueryTile {
  int sequence;
  int start;  // its first token in a packed tensor, else 0
  int length; // in tokens
  int tile;
  bool in_sequence; // false for packed tokens outside every sequence, which see nothing
  bool faulty;      // the offsets are bad, and no token is in a sequence
};

struct Batch {
  Offsets offsets; // `q_tokens` counts those of each sequence unless the queries are packed
  u32 heads;

  // The tile that a slot of the grid stands for. A tile has `tile` rows, and each token takes
  // `lines` of them: one for each query head that shares the tile.
  DEVICE QueryTile tile_in_slot(u32 slot, u32 tile, u32 lines) const {
    const u32 sequences = offsets.sequences;
    if (!offsets.q)
      return {int(slot % sequences), 0, offsets.q_tokens, int(slot / sequences), true, false};
    if (offsets.are_bad())
      return {0, 0, offsets.q_tokens, int(slot), false, true};
    const Segments segments{offsets.q, offsets.sequences, offsets.q_tokens, lines};
    const int segment = segments.segment_of_slot(slot, tile);
    return {clamp(segment - 1, 0, offsets.sequences - 1),
            segments.start(segment),
            segments.length(segment),
            int(slot) - segments.first_slot(segment, tile),
            segments.is_sequence(segment),
            false};
  }
};

// The keys of a sequence with at most `max_queries` queries may be split among workgroups. Each
// leaves a normalised result here, and merge.hip joins them.
struct PartialResults {
  float *outputs;    // (row, split, channel)
  SoftmaxRow *stats; // (row, split). A large LSE would be too coarse to weigh the parts by
  int *counts;       // for each row: how many splits it has. With one, its result is already final.
                     // Null if every row has `splits`.
  int splits, max_queries;

  DEVICE bool may_split(const QueryTile &q) const {
    return splits > 1 && q.length <= max_queries && q.in_sequence;
  }

  // The row of a token and head in the arrays above. A sequence's rows must start after those of
  // the sequences before it. Its packed offset and `sequence * max_queries` both ensure that, so
  // the smaller one is used.
  DEVICE i64 row(const Batch &batch, const QueryTile &q, int token, int head) const {
    const i64 before = i64(q.sequence) * max_queries;
    return ((batch.offsets.q ? lesser<i64>(q.start, before) : before) + token) * batch.heads + head;
  }
};

template <class T> struct Results {
  Tokens<T> out;
  Tokens<float> lse; // may be null, as may the sinks
  const float *sinks;
  PartialResults parts;

  DEVICE float sink(int head) const { return sinks ? sinks[head] : -infinity(); }

  DEVICE void store(const QueryTile &q, int token, int head, u32 channel, Quad x) const {
    T *row = out.at(q.sequence, q.start + token, head);
    *reinterpret_cast<Vector<u32, 2> *>(row + channel) = narrow<T>(x);
  }
  DEVICE void store_lse(const QueryTile &q, int token, int head, float x) const {
    if (lse.data)
      *lse.at(q.sequence, q.start + token, head) = x;
  }
};

} // namespace attnkit
