// Cuts a packed axis into tiles without the host knowing the offsets.
#pragma once
#include "common/platform.h"

namespace attnkit {

// Segment s + 1 is sequence s. The first and last segments are the tokens that no sequence owns.
// Offsets are clamped, so bad ones give wrong segments but never a token outside the axis.
struct Segments {
  const int *offsets;
  int sequences, tokens;
  u32 lines = 1; // that each token has in a tile, where its heads share one

  DEVICE bool is_sequence(int segment) const { return segment > 0 && segment <= sequences; }
  DEVICE int start(int segment) const {
    if (segment == 0)
      return 0;
    return segment > sequences + 1 ? tokens : clamp(offsets[segment - 1], 0, tokens);
  }
  DEVICE int length(int segment) const { return greater(start(segment + 1) - start(segment), 0); }

  // Each segment's tiles take consecutive slots, of all lines / tile + sequences + 2. Some are
  // idle.
  DEVICE int first_slot(int segment, u32 tile) const {
    return start(segment) * lines / tile + segment;
  }
  DEVICE int segment_of_slot(int slot, u32 tile) const {
    int low = 0, high = sequences + 1;
    while (low < high) {
      const int middle = (low + high + 1) / 2;
      if (first_slot(middle, tile) <= slot)
        low = middle;
      else
        high = middle - 1;
    }
    return low;
  }
};

} // namespace attnkit
