// A tile in LDS that can be read by rows and by columns, both without bank conflicts.
//
// It is a row of panels, each 128 bytes wide (64 where that does not divide the width) and stored
// row by row. The 16-byte chunks of every 128 bytes are permuted by the row's low bits. Nothing is
// padded, so a panel is filled in the order of its addresses, as loads straight to LDS need.
#pragma once
#include "hip/memory.h"

namespace attnkit {

template <class T, int kRowCount, int kChannelCount> class SharedTile {
public:
  using Element = T;
  static constexpr int kRows = kRowCount, kChannels = kChannelCount;
  static constexpr int kRowBytes = kChannels * sizeof(T), kBytes = kRows * kRowBytes;
  static constexpr int kPanelWidth = kRowBytes % 128 ? 64 : 128; // in bytes
  static constexpr int kPanels = kRowBytes / kPanelWidth, kPanelBytes = kRows * kPanelWidth;
  static constexpr int kPanelChannels = kPanelWidth / sizeof(T);
  static constexpr int kPanelBlocks = kPanelChannels / kLines;
  static constexpr bool kTransposingRead = kCdna4 && sizeof(T) == 2;
  static_assert(kRowBytes % 64 == 0 && kRows % kLines == 0);

  DEVICE explicit SharedTile(LdsPointer base) : base_(base) {}

  static constexpr int kPeriod = kHygon ? 2048 : 1024; // of the permutation, in bytes

  // The swizzle: maps a byte's offset in an unpermuted panel to its offset in LDS. It is its own
  // inverse.
  DEVICE static u32 permute(u32 offset) {
    const u32 line = offset / 128;
    const u32 narrow = (line & 1) | (line & 2) * 3;
    // On Hygon, adjacent lanes read rows that are four apart.
    if constexpr (kHygon)
      return offset ^
             16 * (kPanelWidth == 128 ? line / 4 % 4 ^ line % 2 * 5 : narrow ^ (line & 4) / 2);
    return offset ^ 16 * (kPanelWidth == 128 ? line % 8 : narrow);
  }

  // The rest of the tile, from a channel that starts a panel or from a block of rows.
  DEVICE SharedTile from_channel(u32 first) const {
    return SharedTile(base_ + first / kPanelChannels * kPanelBytes);
  }
  DEVICE SharedTile from_block(u32 block) const {
    return SharedTile(base_ + block * kLines * kPanelWidth);
  }

  // An MFMA operand whose lines are the 16 rows of `block`, with bytes 64 * `step` to 64 * `step` +
  // 63 of each.
  DEVICE Fragment read_rows(int block, int step) const {
    return lds_at<Fragment>(row_address(block, operand_line(), step));
  }
  DEVICE void write_rows(int block, int step, Fragment x) const {
    lds_at<Fragment>(row_address(block, lane_line(), step)) = x;
  }

  // A panel's columns as they were read from LDS. Transposing them is a separate call, `fragment`,
  // so that other work can cover the read's latency.
  struct Columns {
    Words<kPanelWidth / kLines> loads[sizeof(Fragment) / sizeof(T)];

    // Lines are channels, in the order of `channel`; the depth is ordered as by `set_operand`.
    DEVICE Fragment fragment(int block) const {
      Fragment result;
      UNROLL for (int word = 0; word < 4; word++) { result[word] = gather(block, word); }
      return result;
    }

  private:
    DEVICE u32 gather(int block, int word) const {
      if constexpr (kTransposingRead) {
        constexpr int kWords = kPanelBlocks / 2;
        const int index = 4 * block + word;
        return loads[index / kWords][index % kWords];
      } else if constexpr (sizeof(T) == 2) {
        return pick_bytes(loads[2 * word][block / 2], loads[2 * word + 1][block / 2],
                          block % 2 ? kHighHalves : kLowHalves);
      } else {
        const u32 interleave = block & 2 ? 0x07030602 : 0x05010400;
        const auto *rows = &loads[4 * word];
        return pick_bytes(pick_bytes(rows[0][block / 4], rows[1][block / 4], interleave),
                          pick_bytes(rows[2][block / 4], rows[3][block / 4], interleave),
                          block % 2 ? kHighHalves : kLowHalves);
      }
    }
  };

  // The depth is the `step`th kDepth<T> rows.
  DEVICE Columns read_columns(int step, int panel) const {
    constexpr int kQuads = kDepth<T> / kLines;
    const u32 row = 4 * lane_group(), line = operand_line();
    if constexpr (kTransposingRead) {
      struct {
        Vector<short, 4> halves[kPanelBlocks][kQuads];
      } result;
      UNROLL for (int block = 0; block < kPanelBlocks; block++) {
        UNROLL for (int quad = 0; quad < kQuads; quad++) {
          const LdsPointer from =
              address(panel, kQuads * step + quad, row + line / 4, 32 * block + line % 4 * 8);
          result.halves[block][quad] = read_transposed(from);
        }
      }
      return bits_as<Columns>(result);
    } else {
      using Load = Words<kPanelWidth / kLines>;
      Columns result;
      UNROLL for (int i = 0; i < 4 * kQuads; i++) {
        result.loads[i] =
            lds_at<Load>(address(panel, kQuads * step + i / 4, row + i % 4, line * sizeof(Load)));
      }
      return result;
    }
  }

  // Which channel of a panel is this line of `Columns::fragment(block)`.
  DEVICE static u32 channel(int block, u32 line) {
    return kTransposingRead ? kLines * block + line : kPanelBlocks * line + block;
  }

  // A product with this tile's columns has its channels in a permuted order. `adjacent` picks the
  // `index`th run of four adjacent channels that this lane holds, for one store.
  struct Adjacent {
    Quad values;
    u32 channel;
  };
  DEVICE static Adjacent adjacent(const Quad *sums, int index) {
    if constexpr (kTransposingRead)
      return {sums[index], kLines * index + 4 * lane_group()};
    const int panel = index / kPanelBlocks, first = index % kPanelBlocks * 4;
    Quad values;
    UNROLL for (int i = 0; i < 4; i++) {
      values[i] =
          sums[panel * kPanelBlocks + (first + i) % kPanelBlocks][(first + i) / kPanelBlocks];
    }
    return {values, panel * kPanelChannels + first + channel(0, 4 * lane_group())};
  }

private:
  // Panel and block stay outside the permutation, so that they become the instruction's immediate.
  DEVICE LdsPointer address(int panel, int block, u32 row, u32 byte) const {
    return base_ + permute(row * kPanelWidth + byte) +
           (panel * kPanelBytes + block * kLines * kPanelWidth);
  }
  DEVICE LdsPointer row_address(int block, u32 row, int step) const {
    constexpr int kSteps = kPanelWidth / 64;
    return address(step / kSteps, block, row, step % kSteps * 64 + 16 * lane_group());
  }

  LdsPointer base_;
};

} // namespace attnkit
