// A warp's matmuls, with operands that it reads 16 x 16 elements at a time.
//
// An operand is a function `(words, block, step)` that fills four registers: those of the result's
// rows or columns 16 * block and on, and of the summed axis from 16 * step on.
#pragma once
#include "cuda/mma/copies.cuh"
#include "cuda/warp_matmul.cuh"

namespace attnkit {

enum class Side { kLeft, kRight };

// An operand from (row, column) of a shared tile on. The matmul sums over the tile's columns, or
// over its rows if kTransposed. The part that is read must lie within a chunk and start at a
// multiple of its width, or else start where a chunk does. Blocks are kBlockRows apart.
template <Side kSide, bool kTransposed, int kBlockRows = 16, class Tile>
DEVICE auto operand(const Tile &tile, u32 row = 0, u32 column = 0) {
  // Each eight lanes name an 8 x 8 quarter, and the multiply wants the quarters in this order.
  constexpr bool kDownFirst = (kSide == Side::kLeft) != kTransposed;
  const u32 lane = threadIdx.x % 32, second = lane / 8 % 2 * 8, third = lane / 16 * 8;
  const u32 start = tile.address(row + lane % 8 + (kDownFirst ? second : third),
                                 column + (kDownFirst ? third : second));
  return [start](u32(&words)[4], int block, int step) {
    const int down = kTransposed ? step * 16 : block * kBlockRows;
    const int across = kTransposed ? block : step;
    const u32 address = (start ^ across % 4 * 32) + across / 4 * Tile::kChunkBytes + down * 128;
    kTransposed ? load_matrices_transposed(words, address) : load_matrices(words, address);
  };
}

// The left operand whose blocks are `fragments(block)`.
template <class Get> DEVICE auto held_operand(Get fragments) {
  return [fragments](u32(&words)[4], int block, int step) {
    FOR_UNROLLED (i, 4)
      words[i] = fragments(block).pairs[step][i];
  };
}

// Adds left times right to the kBlocks accumulators `sums(block)`, summing kDepth products each.
template <int kDepth, int kBlocks = kTiles, class Sums, class Left, class Right>
DEVICE void multiply(Sums sums, Left left, Right right) {
  constexpr int kColumns = sizeof(sums(0).values) / sizeof(float) * 2;
  FOR_UNROLLED (step, kDepth / 16) {
    u32 a[kBlocks][4];
    FOR_UNROLLED (block, kBlocks)
      left(a[block], block, step);
    FOR_UNROLLED (across, kColumns / 16) {
      u32 b[4];
      right(b, across, step);
      FOR_UNROLLED (block, kBlocks)
        FOR_UNROLLED (i, 2) {
          const int slot = 4 * across + 2 * i;
          warp_matmul<Element>(sums(block), slot, slot + 1, a[block], b[2 * i], b[2 * i + 1]);
        }
    }
  }
}

// The block's own rows of one tensor, as the left operand of every step. They stay in registers if
// kHeld, and then take no shared memory.
template <int kColumns, int kWidth, bool kHeld> class OwnRows {
public:
  using Tile = SharedTile<kOwn, kColumns>;
  static constexpr int kSharedBytes = kHeld ? 0 : sizeof(Tile);

  DEVICE explicit OwnRows(void *room) : tile(*static_cast<Tile *>(room)) {}

  // They are complete after `wait_for_copies` and a barrier.
  DEVICE void load(const SourceRows &rows, int first) {
    if constexpr (kHeld) {
      FOR_UNROLLED (i, 2 * kTiles)
        hold_row(rows, first, i / 2, i % 2);
    } else {
      TileCopy<Tile, kWidth> copy;
      copy.start(tile, rows, first);
      copy.finish();
    }
  }

  // Gives the dot products of these rows with those of `streamed`.
  template <class Streamed>
  DEVICE void dot(const Streamed &streamed, PerTile<Accumulator<kStreamed>> &products) {
    FOR_UNROLLED (i, kTiles)
      products[i].clear();
    multiply<kColumns>([&](int i) -> auto & { return products[i]; }, as_operand(),
                       operand<Side::kRight, false>(streamed));
  }

  Tile &tile;

private:
  DEVICE auto as_operand() {
    if constexpr (kHeld)
      return held_operand([this](int i) -> auto & { return held_[i]; });
    else
      return operand<Side::kLeft, false, kGroupRows>(tile, first_warp_row());
  }

  DEVICE void hold_row(const SourceRows &rows, int first, int which, int half) {
    const int row = first + group_of(which) * kGroupRows + thread_row(half);
    const u32 *pairs = reinterpret_cast<const u32 *>(rows.data + row * rows.stride);
    FOR_UNROLLED (pair, kColumns / 8) {
      const bool present = row < rows.length && pair * 8 < kWidth;
      held_[which].at(half, pair) = present ? __ldg(pairs + pair * 4 + threadIdx.x % 4) : 0;
    }
  }

  PerTile<Fragments<Element, kColumns>> held_;
};

} // namespace attnkit
