// Brings one tile after another from a `RowWindow` in global memory into LDS.
#pragma once
#include "hip/matmul.h"

namespace attnkit {

enum class LoadPath {
  kPlain,     // load, wait, compute
  kRegisters, // the next tile is in flight to registers
  kDirect,    // the next tile is in flight to a second buffer in LDS
};

// Each wave fills a part of every panel, in passes of one load instruction.
template <class SharedTile, int kThreads, LoadPath kLoadPath> class TileStream {
  static constexpr bool kDirect = kLoadPath == LoadPath::kDirect;
  static constexpr int kShare = SharedTile::kPanelBytes / kThreads;
  static constexpr int kLaneBytes =
      kDirect ? (kCdna4 && kShare >= 16 ? 16 : 4) : (kShare >= 16 ? 16 : kShare);
  static constexpr int kPasses = kShare / kLaneBytes, kPassBytes = kWaveSize * kLaneBytes;
  static_assert(kLaneBytes >= 4 && kPasses * kLaneBytes * kThreads == SharedTile::kPanelBytes);

public:
  using Tile = SharedTile;
  static constexpr bool kPrefetch = kLoadPath != LoadPath::kPlain;
  static constexpr int kLdsBytes = Tile::kBytes * (kDirect ? 2 : 1);
  static constexpr int kLoads = kPasses * Tile::kPanels; // for each tile and wave

  DEVICE explicit TileStream(LdsPointer lds) : lds_(lds), wave_(wave_index()) {}

  // Starts one stage's share of a tile's loads. The direct path writes to the LDS buffer that does
  // not hold the latest tile, so all waves must be done with the tile before that one.
  template <class Window> DEVICE void fetch(const Window &window, Stage stage = {0, 1}) {
    repeat<kLoads>([&](auto load) {
      if (load * stage.count / kLoads != stage.index)
        return;
      constexpr int panel = load / kPasses, pass = load % kPasses, kWidth = Tile::kPanelWidth;
      const u32 at = source_of(pass), row = at / kWidth, byte = at % kWidth;
      if constexpr (kDirect) {
        const u32 part = buffer_ + wave_ * kPasses * kPassBytes + panel * Tile::kPanelBytes;
        window.template copy<kLaneBytes, panel * kWidth, kWidth, pass * kPassBytes>(lds_ + part,
                                                                                    row, byte);
      } else {
        staged_[load] = window.template load<kLaneBytes, panel * kWidth, kWidth>(row, byte);
      }
    });
  }

  // Waits for this wave's loads of the tile and puts them in LDS. The kYounger loads that were
  // issued after them stay in flight. The tile can be read after a barrier. Except on the direct
  // path it overwrites the previous tile, so all waves must be done with that.
  template <int kYounger> DEVICE Tile land() {
    keep_order();
    wait_for_global<kYounger>();
    const Tile tile(lds_ + buffer_);
    if constexpr (kDirect) {
      buffer_ ^= Tile::kBytes;
    } else {
      UNROLL for (int load = 0; load < kLoads; load++) {
        const int ahead = load / kPasses * Tile::kPanelBytes + load % kPasses * kPassBytes;
        lds_at<Words<kLaneBytes>>(lds_ + first_place() + ahead) = staged_[load];
      }
    }
    return tile;
  }

  // `start` and `arrive` are for two streams that alternate, as K and V do: the barrier in one's
  // `arrive` also shows that all waves are done with the other's tile. After each `arrive`, call
  // `start` for the next tile before the other stream's `arrive`.
  template <class Window> DEVICE void start(const Window &window, Stage stage = {0, 1}) {
    if constexpr (kPrefetch)
      fetch(window, stage);
  }
  template <class Other, class Window> DEVICE Tile arrive(const Other &, const Window &current) {
    if constexpr (!kPrefetch)
      fetch(current);
    const Tile tile = land<(kPrefetch ? Other::kLoads : 0)>();
    barrier();
    return tile;
  }

private:
  DEVICE static u32 first_place() {
    return thread_index() / kWaveSize * kPasses * kPassBytes + lane_index() * kLaneBytes;
  }
  // The offset, in an unpermuted panel, of the bytes that this thread writes to LDS in a pass.
  DEVICE static u32 source_of(int pass) { return Tile::permute(first_place() + pass * kPassBytes); }

  LdsPointer lds_;
  u32 wave_, buffer_ = 0;
  Words<kLaneBytes> staged_[kDirect ? 1 : kLoads];
};

// Two streams whose tiles are both in use throughout a step, and so land together.
template <class First, class Second> class StreamPair {
public:
  struct Tiles {
    typename First::Tile first;
    typename Second::Tile second;
  };

  DEVICE explicit StreamPair(LdsPointer lds) : first_(lds), second_(lds + First::kLdsBytes) {}

  template <class A, class B> DEVICE void start(const A &first, const B &second) {
    first_.start(first);
    keep_order();
    second_.start(second);
    keep_order();
  }
  // The same, as a stage's share.
  template <class A, class B> DEVICE void start(const A &first, const B &second, Stage stage) {
    stage.share(2, [&](int i) { i ? second_.start(second) : first_.start(first); });
  }

  // As `TileStream::land`, but the plain path first fetches these tiles.
  template <int kYounger, class A, class B> DEVICE Tiles land(const A &first, const B &second) {
    if constexpr (!First::kPrefetch) {
      first_.fetch(first);
      keep_order();
      second_.fetch(second);
    }
    constexpr int kLeft = First::kPrefetch ? kYounger : 0;
    return {first_.template land<Second::kLoads + kLeft>(), second_.template land<kLeft>()};
  }

private:
  First first_;
  Second second_;
};

// After a loop: ends the fetch that ran past its last tile, and frees the LDS for other use.
DEVICE void drain_streams() {
  wait_for_global<0>();
  barrier();
}

} // namespace attnkit
