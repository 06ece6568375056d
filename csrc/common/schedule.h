// The order in which blocks take tiles. A tile's rank is 0 for the one with the most causal work.
#pragma once
#include "common/platform.h"

namespace attnkit {

struct RankedTile {
  int head; // counted over the whole batch
  int rank; // -1 where a pair has no second tile
};

struct TileOrder {
  int heads, tiles;
  int section; // how many heads share the L2 cache at a time

  // The `tiles` schedule: section by section, and in each the longest tiles of all its heads first.
  // If a section starts at the head `tail`, it takes all those that are left.
  DEVICE int count() const { return heads * tiles; }
  DEVICE RankedTile longest_first(u32 index, u32 tail = ~0u) const {
    const int first = lesser(index / (section * tiles) * section, tail);
    const u32 within = index - first * tiles;
    const u32 width = first == tail ? heads - first : lesser(section, heads - first);
    return {first + int(within % width), int(within / width)};
  }

  // The `paired` schedule: the longest tile with the shortest, so that all pairs take equally long.
  DEVICE int pair_count() const { return heads * ceil_div(tiles, 2); }
  DEVICE RankedTile paired(u32 pair, bool second) const {
    const u32 pairs = ceil_div(tiles, 2);
    const int rank = pair % pairs, partner = tiles - 1 - rank;
    return {int(pair / pairs), !second ? rank : partner == rank ? -1 : partner};
  }
};

} // namespace attnkit
