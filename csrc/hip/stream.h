// Brings one tile after another from global memory into LDS.
//
// A source gives bytes of a tile's rows, as `RowWindow` does: `load` into registers, and for the
// direct route `copy` into LDS. Each is exactly one load instruction, since waits count them.
#pragma once
#include "hip/tile.h"

namespace attnkit {

enum class Route {
  kPlain,     // load, wait, compute
  kRegisters, // the next tile is in flight to registers
  kDirect,    // the next tile is in flight to a second buffer in LDS
};

template <class SharedTile, int kThreads, Route kRoute> class TileStream {
public:
  using Tile = SharedTile;

private:
  static constexpr bool kDirect = kRoute == Route::kDirect;
  static constexpr int kShare =
      Tile::kPanelBytes < 16 * kThreads ? Tile::kPanelBytes / kThreads : 16;
  static constexpr int kLaneBytes = !kDirect || (kCdna4 && kShare == 16) ? kShare : 4;
  static constexpr int kPassBytes = kThreads * kLaneBytes;
  static constexpr int kPasses = Tile::kPanelBytes / kPassBytes;
  static_assert(kLaneBytes >= 4 && kPasses * kPassBytes == Tile::kPanelBytes);

public:
  static constexpr bool kPrefetch = kRoute != Route::kPlain;
  static constexpr int kLdsBytes = Tile::kBytes * (kDirect ? 2 : 1);
  static constexpr int kLoads = kPasses * Tile::kPanels; // for each tile and wave

  DEVICE explicit TileStream(LdsPointer lds) : lds_(lds), wave_(wave_index()) {}

  // Starts the loads of a tile. The direct route overwrites the tile before the last that landed.
  template <class Source> DEVICE void fetch(const Source &source) {
    keep_order();
    const LdsPointer to = lds_ + buffer_ + wave_ * kWaveSize * kLaneBytes;
    repeat<kLoads>([&](auto load) {
      constexpr int pass = load / Tile::kPanels, panel = load % Tile::kPanels;
      constexpr int kWidth = Tile::kPanelWidth;
      const u32 at = place(pass);
      if constexpr (kDirect)
        source.template copy<kLaneBytes, panel * kWidth, kWidth>(to + distance(load), at / kWidth,
                                                                 at % kWidth);
      else
        staged_[load] =
            source.template load<kLaneBytes, panel * kWidth, kWidth>(at / kWidth, at % kWidth);
    });
    keep_order();
  }

  // Ends this wave's share of the fetch, leaving kYounger later loads in flight. The tile can be
  // read after a barrier. Except on the direct route, all waves must be done with the tile before.
  template <int kYounger> DEVICE Tile land() {
    keep_order();
    wait_for_global<kYounger>();
    const Tile tile(lds_ + buffer_);
    if constexpr (kDirect) {
      buffer_ ^= Tile::kBytes;
    } else {
      UNROLL for (int load = 0; load < kLoads; load++) {
        lds_at<Words<kLaneBytes>>(lds_ + thread_index() * kLaneBytes + distance(load)) =
            staged_[load];
      }
    }
    return tile;
  }

  // For two streams that take turns, so that each one's barrier frees the other's tile.
  template <class Source> DEVICE void start(const Source &first) {
    if constexpr (kPrefetch)
      fetch(first);
  }
  template <class Other, class Source>
  DEVICE Tile advance(const Other &, const Source &current, const Source &next) {
    if constexpr (!kPrefetch)
      fetch(current);
    const Tile tile = land<(kPrefetch ? Other::kLoads : 0)>();
    barrier();
    start(next);
    return tile;
  }

private:
  DEVICE static constexpr int distance(int load) {
    return load / Tile::kPanels * kPassBytes + load % Tile::kPanels * Tile::kPanelBytes;
  }
  // What belongs at this thread's place in a panel. The permutation repeats every 1024 bytes.
  DEVICE static u32 place(int pass) {
    const u32 first = pass * kPassBytes;
    return Tile::permute(thread_index() * kLaneBytes + first % 1024) + first / 1024 * 1024;
  }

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
    second_.start(second);
  }

  // As `TileStream::land`, but the plain route first fetches these tiles.
  template <int kYounger, class A, class B> DEVICE Tiles land(const A &first, const B &second) {
    if constexpr (!First::kPrefetch) {
      first_.fetch(first);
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
