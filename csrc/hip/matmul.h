// The two products of a tile in LDS with lines that a wave holds in registers.
// In both, the LDS reads for the next step are in flight during this step's MFMAs.
#pragma once
#include "hip/tile.h"

namespace attnkit {

// Each line's dot product with each row of the tile, as for Q K^T.
template <class Tile, int kBlocks, int kSteps>
DEVICE Product<kBlocks, Tile::kRows> dot_rows(const Registers<Fragment, kBlocks, kSteps> &lines,
                                              const Tile &tile) {
  constexpr int kParts = Tile::kRows / kLines, kBatch = lesser(kParts, 2);
  constexpr int kReads = kSteps * kParts;
  Product<kBlocks, Tile::kRows> result;
  Fragment rows[kReads];
  UNROLL for (int first = -kBatch; first < kReads; first += kBatch) {
    UNROLL for (int i = first + kBatch; i < lesser(first + 2 * kBatch, kReads); i++) {
      rows[i] = tile.read_rows(i % kParts, i / kParts);
    }
    keep_order();
    UNROLL for (int i = greater(first, 0); i < first + kBatch; i++) {
      UNROLL for (int block = 0; block < kBlocks; block++) {
        Quad &sum = result[block][i % kParts];
        sum = mfma<typename Tile::Element>(rows[i], lines[block][i / kParts], sum);
      }
    }
    keep_order();
  }
  return result;
}

// Adds to each line of `sums` the tile's rows times that line's weights, as for P V. The sums may
// cover only the tile's first panels; their order is that of `Tile::adjacent`.
template <class Tile, int kBlocks, int kSteps, int kParts>
DEVICE void add_rows(Registers<Quad, kBlocks, kParts> &sums,
                     const Registers<Fragment, kBlocks, kSteps> &weights, const Tile &tile) {
  using T = typename Tile::Element;
  constexpr int kPanels = kParts / Tile::kPanelBlocks, kReads = kSteps * kPanels;
  static_assert(kPanels * Tile::kPanelBlocks == kParts);
  typename Tile::Columns next = tile.read_columns(0, 0);
  UNROLL for (int i = 0; i < kReads; i++) {
    const typename Tile::Columns columns = next;
    if (i + 1 < kReads)
      next = tile.read_columns((i + 1) / kPanels, (i + 1) % kPanels);
    keep_order();
    UNROLL for (int part = 0; part < Tile::kPanelBlocks; part++) {
      const Fragment fragment = columns.fragment(part);
      UNROLL for (int block = 0; block < kBlocks; block++) {
        Quad &sum = sums[block][i % kPanels * Tile::kPanelBlocks + part];
        sum = mfma<T, Weight<T>>(fragment, weights[block][i / kPanels], sum);
      }
    }
    keep_order();
  }
}

} // namespace attnkit
