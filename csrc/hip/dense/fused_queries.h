// The fused backward pass's share of the queries' gradient, from a workgroup that holds keys.
//
// The sum runs over the keys, which lie across lanes and waves. So the scores' gradient goes
// through LDS, and each wave multiplies all of it by some of the keys' channels.
#pragma once
#include "hip/dense/tile_iterator.h"
#include "hip/matmul.h"

namespace attnkit {

// Covers kWidth channels.
template <int kWidth> class FusedQueries {
  static constexpr int kOwnBlocks = (kWidth / kLines + kWaves - 1) / kWaves;
  using Tile = SharedTile<Input, kHeld, kStreamed>;

public:
  static constexpr int kLdsBytes = Tile::kBytes;
  static constexpr int kAtomics = kOwnBlocks * kStreamed / 4; // for each step and wave

  DEVICE FusedQueries(LdsPointer lds, u32 first_channel)
      : tile_(lds), first_channel_(first_channel) {}

  DEVICE void load_keys(const Rows<const Input, kHeadDim> &k, int first) {
    const Buffer buffer = k.window(first, kHeld).buffer;
    UNROLL for (int block = 0; block < kOwnBlocks; block++) {
      const u32 corner = pinned(column<Input>(block) + streamed_index(0, 0) * k.stride);
      UNROLL for (int step = 0; step < kHeld / kDepth<Input>; step++) {
        Vector<u16, 8> entries;
        UNROLL for (int i = 0; i < 8; i++) {
          entries[i] = buffer.load<u16>(corner + ((2 * step + i / 4) * kLines + i % 4) * k.stride);
        }
        keys_[block][step] = bits_as<Fragment>(entries);
      }
    }
  }

  DEVICE void share(const Operand<Input, kBlocks, kStreamed> &d_scores) const {
    const Tile own = tile_.from_block(thread_index() / kWaveSize * kBlocks);
    UNROLL for (int i = 0; i < kBlocks * kStreamed / kDepth<Input>; i++) {
      own.write_rows(i % kBlocks, i / kBlocks, d_scores[i % kBlocks][i / kBlocks]);
    }
  }

  // A step's share of the queries' gradient, on its way to the sums.
  struct Pending {
    Product<kOwnBlocks, kStreamed> product;
    Step step = {1 << 30}; // past the last row, so that the first round adds nothing
  };

  // These two come after `share` and a barrier.
  using Columns = typename Tile::Columns;
  DEVICE Columns read_first() const { return tile_.read_columns(0, 0); }
  template <bool kFloat32> DEVICE Pending multiply(Step step, const Columns &first) const {
    Pending result{{}, step};
    gemm_nn<kFloat32>(result.product, keys_, tile_, first);
    return result;
  }

  // Does a stage's share of the atomics. The rows of `sums` are kHeadDim apart.
  DEVICE void add_to(const Rows<float, kHeadDim> &sums, const Pending &pending,
                     Stage stage = {0, 1}) const {
    const Buffer buffer = tile_at(sums, pending.step).buffer;
    constexpr u32 kStride = kHeadDim * sizeof(float);
    stage.share(kOwnBlocks, [&](int block) {
      const u32 corner =
          pinned(column<float>(block) + query_at(Tile::channel(0, 4 * lane_group())) * kStride);
      UNROLL for (int i = 0; i < kStreamed / 4; i++) {
        buffer.add(corner + query_at(Tile::channel(i / 4, i % 4)) * kStride,
                   pending.product[block][i / 4][i % 4]);
      }
    });
  }

private:
  // This lane's byte in a row of T.
  template <class T> DEVICE u32 column(int block) const {
    const u32 within = (thread_index() / kWaveSize * kOwnBlocks + block) * kLines + lane_line();
    const u32 channel = first_channel_ + within;
    return within < kWidth && channel < kHeadDim ? channel * sizeof(T) : Buffer::kOutside;
  }

  // The query at a place in an operand, which undoes the order of `set_operand`. It only permutes
  // bits, so terms with no bits in common may be mapped separately and then added.
  DEVICE static u32 query_at(u32 place) {
    return (place & ~28) | (place & 24) / 2 | (place & 4) * 4;
  }

  Tile tile_;
  u32 first_channel_;
  Operand<Input, kOwnBlocks, kHeld> keys_; // the lines are channels
};

} // namespace attnkit
