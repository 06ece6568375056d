// What the host passes to the dense kernels. backends/cuda/arguments.py packs these, and every
// compile checks its idea of their layout against this one.
#pragma once
#include "common/schedule.h"
#include "common/scores.h"

namespace attnkit {

struct Shape {
  const int *q_offsets, *k_offsets; // of packed sequences
  int batch, heads, group;          // `group` query heads share a KV head
  int q_len, kv_len;                // token counts when packed
  int q_offset, bottom_right;       // bottom_right adds each sequence's kv_len - q_len
  int left, right;
};

struct Schedule {
  int *counter; // starts at 0. Without one, tiles are dealt to the blocks back and forth
  TileOrder order;
  int tail; // the first head of the last section, which may be wider than the others
  int heads_per_batch, paired;
  // A pass that owns keys cuts each group of query heads into shares of at least so many heads.
  int shares, share_heads;
};

struct Scoring {
  const float *slopes, *sinks;
  u64 seed; // or with `seed_in_memory` its address
  int slope_batch_stride, slope_head_stride;
  ScoreScale scale;
  u32 drop_threshold;
  float keep_factor;
  int seed_in_memory;

  DEVICE u64 dropout_seed() const {
    return seed_in_memory ? *reinterpret_cast<const u64 *>(seed) : seed;
  }
};

// A (batch, head, row, channel) tensor of 16-bit elements.
struct Rows {
  u16 *data;
  i64 batch_stride, head_stride, row_stride;
  int width;

  DEVICE u16 *at(int batch, int head, int row) const {
    return data + batch * batch_stride + head * head_stride + row * row_stride;
  }
};

// A (batch, head, row, channel) tensor that threads load tiles from. Strides are in bytes.
struct Source {
  const u8 *data;
  i64 batch_stride, head_stride, row_stride;
};

// What a kernel loads a tensor through: on Hopper, the copy engine does it.
struct TensorMap;
template <bool kHopper> struct InputOf {
  using Type = Source;
};
template <> struct InputOf<true> {
  using Type = TensorMap;
};
using Input = InputOf<Chip::kHopper>::Type;

// FP8 keys have the largest squared norm of each run of this many noted, as (batch, KV head, run).
constexpr int kNormRows = 128;

enum class MaskType : int { kBool, kFloat16, kBFloat16, kFloat32, kFloat64 };

// A mask tensor or its gradient. A broadcast axis has stride 0.
struct Mask {
  void *entries;
  const float *head_scales;
  i64 batch_stride, head_stride, row_stride, key_stride;
  MaskType type;
  int has_pairs; // whether keys 2i and 2i + 1 are neighbours in memory, and aligned as one
  int is_staged; // whether the copy engine brings its tiles to shared memory, beside the keys

  DEVICE i64 index(int batch, int head, int row, int key) const {
    return batch * batch_stride + head * head_stride + row * row_stride + key * key_stride;
  }
};

// Of 32 neighbouring tiles, with a bit for each.
struct alignas(16) TileStates {
  u32 visible, holes, biased;
};

// What the scan found in each tile of a mask tensor or function. A kernel's block owns a tile of
// one axis and streams the other, and the tiles that it may meet are a line. Strides count lines,
// but for `streamed_stride`, which is 1. A broadcast axis has stride 0.
//
// A tensor has room for every tile's bits. A function has it for the last few mixed tiles of each
// line, and is evaluated again for the others. Many masks let every row see the first few keys, so
// a line that owns those has room for all its bits, just before its own place and in reverse.
// Without `states`, a mask tensor was too small to be worth a scan.
struct MaskTiles {
  TileStates *states;
  void *bits;
  int batch_stride, head_stride, own_stride, streamed_stride;
  int states_per_line, bits_per_line;
};

// Tile states, and the flags of a step.
constexpr int kVisible = 1; // some entry is not hidden
constexpr int kHoles = 2;   // some entry is hidden: see the tile's bits
constexpr int kBiased = 4;  // some visible entry adds to its score
constexpr int kBandEdge = 8;
constexpr int kNoBits = 16; // with kHoles: no scan has left any

// A tile's bits are one word for each row and quad lane, with a bit for each of the lane's slots.
template <bool kNarrow> struct MaskWordOf {
  using Type = u32;
};
template <> struct MaskWordOf<true> {
  using Type = u16;
};
template <int kColumns> using MaskWord = typename MaskWordOf<kColumns <= 64>::Type;

// What the backward pass keeps for two neighbouring rows.
struct alignas(16) RowPair {
  // A large LSE would lose bits in base 2, so kernels subtract it as the forward pass gave it. The
  // lowest bit of `lse` marks all rows of such a granule, and `lse` is what remains to subtract.
  DEVICE static float marked(float lse, bool mark) {
    return from_bits<float>(from_bits<u32>(lse) & ~1u | mark);
  }
  DEVICE static bool is_marked(float lse) { return from_bits<u32>(lse) & 1; }

  float lse[2];   // in base 2, and +inf for a row that is empty or absent
  float delta[2]; // sum(out * d_out) - d_lse
};

// The float32 sums of a mask's gradient, and the gradient itself unless they are it.
struct MaskGradient {
  float *sums;
  void *rounded;
  i64 count;
  MaskType type;
  int copies; // of the sums, one after another
};

// Scratch of the backward pass. Each sequence's rows start at a multiple of `granule`.
struct RowScratch {
  RowPair *pairs;
  float4 *d_query; // float32 sums of the fused form, in 64x64 register tiles
  const float *lse;
  int *bad_offsets; // whether a packed call has any
  int *counters;    // a `Schedule::counter` for each launch
  int rows_per_head, granule;
  // Blocks spread their atomic adds to a small mask's gradient over copies this far apart, or 0.
  int mask_copy_stride;

  static constexpr int kCounters = 8, kMaskCopies = 32;
};

} // namespace attnkit
