// Tiles in shared memory and in a warpgroup's registers, and the matmuls between them.
#pragma once
#include "cuda/hopper.cuh"

namespace attnkit {

constexpr int kGroupRows = 64; // of a register tile
constexpr int kChunk = 64;     // 16-bit columns in a 128-byte swizzled row

// 16-bit elements, as chunks of 64 columns in the 128-byte swizzle that TMA and wgmma share.
template <int kRowCount, int kColumnCount> struct alignas(1024) SharedTile {
  static constexpr int kRows = kRowCount, kColumns = kColumnCount;
  static constexpr int kChunks = (kColumns + kChunk - 1) / kChunk, kChunkBytes = kRows * 128;
  static_assert(kRows % 16 == 0 && kColumns % 16 == 0);

  u8 chunks[kChunks][kChunkBytes];

  // The address of eight elements. `column` is a multiple of 8.
  DEVICE u32 address(u32 row, u32 column) const {
    return shared_address(this) + column / kChunk * kChunkBytes + row * 128 +
           ((column / 8 ^ row) % 8) * 16;
  }
};

// A wgmma operand that starts at (row, column) of a tile. The summed axis is the tile's columns,
// or its rows if kTransposed.
template <class Tile, bool kTransposed> class Operand {
public:
  DEVICE Operand(const Tile &tile, u32 row = 0, u32 chunk = 0)
      : low_((shared_address(&tile) + chunk * Tile::kChunkBytes + row * 128) / 16 % 0x4000 |
             Tile::kChunkBytes / 16 << 16) {
    // Or the compiler works out every step's descriptor ahead of the main loop, and spills them.
    asm volatile("" : "+r"(low_));
  }

  static constexpr int kSteps = (kTransposed ? Tile::kRows : Tile::kColumns) / 16;

  DEVICE u64 descriptor(int step) const {
    constexpr u64 kSwizzle128 = 1ull << 62, kEightRowStride = u64(1024 / 16) << 32;
    const int bytes = kTransposed ? step * 16 * 128 : step / 4 * Tile::kChunkBytes + step % 4 * 32;
    return kSwizzle128 | kEightRowStride | (low_ + bytes / 16);
  }

private:
  u32 low_;
};

// A matmul sums over the columns of a K-major tile, as it does for both operands of Q K^T, and over
// the rows of an MN-major one, as it does for V in P V.
template <class Tile> DEVICE auto k_major(const Tile &tile, u32 first_row = 0) {
  return Operand<Tile, false>(tile, first_row);
}
template <class Tile> DEVICE auto mn_major(const Tile &tile, u32 first_chunk = 0) {
  return Operand<Tile, true>(tile, 0, first_chunk);
}

// A thread holds two rows of a register tile, and two of every eight columns: its "slots".
DEVICE int thread_row(int half) {
  return threadIdx.x % 128 / 32 * 16 + lane_index() / 4 + 8 * half;
}
DEVICE int thread_column() { return threadIdx.x % 4 * 2; }
DEVICE constexpr int slot_column(int slot) { return slot / 2 * 8 + slot % 2; }
// Its column less its row, from the thread's first entry. The two rows share most values.
DEVICE constexpr int diagonal(int half, int slot) { return slot_column(slot) - 8 * half; }

#define FOR_UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)

// 64 rows of floats.
template <int kColumns> struct Accumulator {
  static constexpr int kSlots = kColumns / 4;
  float values[kColumns / 2];

  DEVICE float &at(int half, int slot) { return values[slot / 2 * 4 + half * 2 + slot % 2]; }

  DEVICE void clear() {
    FOR_UNROLLED (i, kColumns / 2)
      values[i] = 0.0f;
  }
  DEVICE void scale_rows(const float (&factors)[2]) {
    FOR_UNROLLED (i, kColumns / 2)
      values[i] *= factors[i / 2 % 2];
  }
  // Keeps the compiler from moving uses of these registers across a fence or a wait.
  DEVICE void pin() {
    FOR_UNROLLED (i, kColumns / 2)
      asm volatile("" : "+f"(values[i])::"memory");
  }
};

// 64 rows of 16-bit elements, as the left operand of a matmul.
template <class Element, int kColumns> struct Fragments {
  static constexpr int kSteps = kColumns / 16;
  u32 pairs[kSteps][4];

  // Slots 2 * pair and 2 * pair + 1 of a row.
  DEVICE u32 &at(int half, int pair) { return pairs[pair / 2][pair % 2 * 2 + half]; }

  DEVICE void round_from(const Accumulator<kColumns> &from) {
    FOR_UNROLLED (i, kColumns / 4)
      pairs[i / 4][i % 4] = Element::pack(from.values[2 * i], from.values[2 * i + 1]);
  }
  template <class Tile> DEVICE void load(const Tile &tile, int first_row, u32 lane = lane_index()) {
    FOR_UNROLLED (step, kSteps)
      load_matrices(pairs[step], address(tile, first_row, step, lane));
  }
  template <class Tile> DEVICE void store(Tile &tile, int first_row, int lane) const {
    FOR_UNROLLED (step, kSteps)
      store_matrices(address(tile, first_row, step, lane), pairs[step]);
  }
  DEVICE void pin() {
    FOR_UNROLLED (i, kColumns / 4)
      asm volatile("" : "+r"(pairs[i / 4][i % 4])::"memory");
  }
  // The lane's address for loading or storing 16 columns.
  template <class Tile>
  DEVICE static u32 address(const Tile &tile, int first_row, int step, u32 lane = lane_index()) {
    const int row = first_row + threadIdx.x % 128 / 32 * 16 + lane % 16;
    return tile.address(row, step * 16 + lane / 16 * 8);
  }
};

// Starts d = a b, or d += a b, as one group for `wait_for_matmuls`.
template <class Element, bool kAdd, int kColumns, class A, bool kTransposeA, class B,
          bool kTransposeB>
DEVICE void start_matmul(Accumulator<kColumns> &d, Operand<A, kTransposeA> a,
                         Operand<B, kTransposeB> b) {
  static_assert(a.kSteps == b.kSteps);
  if constexpr (kAdd)
    d.pin();
  begin_matmuls();
  FOR_UNROLLED (step, b.kSteps)
    Wgmma<Element, kColumns>::template run<kTransposeA, kTransposeB>(
        d.values, a.descriptor(step), b.descriptor(step), kAdd || step > 0);
  commit_matmuls();
}

template <class Element, bool kAdd, int kColumns, int kDepth, class B, bool kTransposeB>
DEVICE void start_matmul(Accumulator<kColumns> &d, Fragments<Element, kDepth> &a,
                         Operand<B, kTransposeB> b) {
  static_assert(kDepth / 16 == b.kSteps);
  if constexpr (kAdd)
    d.pin();
  a.pin();
  begin_matmuls();
  FOR_UNROLLED (step, b.kSteps)
    Wgmma<Element, kColumns>::template run<kTransposeB>(d.values, a.pairs[step], b.descriptor(step),
                                                        kAdd || step > 0);
  commit_matmuls();
}

// Waits until only kPending matmuls are running, which leaves `results` complete.
template <int kPending, class... Results> DEVICE void finish_matmuls(Results &...results) {
  wait_for_matmuls<kPending>();
  (results.pin(), ...);
}

// The four lanes of a quad share their rows.
DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}
DEVICE float warp_max(float x) {
  FOR_UNROLLED (round, 5)
    x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1 << round));
  return x;
}
DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

// Word i of lane l changes places with word l of lane i.
DEVICE void quad_transpose(u32 (&words)[4]) {
  FOR_UNROLLED (round, 2) {
    const int bit = 1 << round;
    const bool upper = threadIdx.x & bit;
    FOR_UNROLLED (i, 4) {
      if (i & bit)
        continue;
      const u32 received = __shfl_xor_sync(kAllLanes, upper ? words[i] : words[i + bit], bit);
      words[i] = upper ? received : words[i];
      words[i + bit] = upper ? words[i + bit] : received;
    }
  }
}

// Writes one of the thread's two rows times `factor`, 16 bytes a lane. `width` is a multiple of 8,
// and 0 for a row that does not exist. Only whole blocks of 32 columns are written.
template <class Element, int kColumns>
DEVICE void store_row(Accumulator<kColumns> &tile, int half, float factor, u16 *row, int width) {
  FOR_UNROLLED (block, kColumns / 32) {
    u32 words[4];
    FOR_UNROLLED (i, 4) {
      const int slot = block * 8 + i * 2;
      words[i] = Element::pack(tile.at(half, slot) * factor, tile.at(half, slot + 1) * factor);
    }
    quad_transpose(words);
    const int column = block * 32 + threadIdx.x % 4 * 8;
    if (column < width)
      *reinterpret_cast<uint4 *>(row + column) = {words[0], words[1], words[2], words[3]};
  }
}

} // namespace attnkit
