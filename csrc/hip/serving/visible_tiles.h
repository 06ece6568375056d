// The tiles of keys that a mask function shows to a workgroup, and which keys of each.
//
// A page that no query sees may hold NaN, and its entry in the table anything. So the answer is
// exact for each key, and comes before the tile is loaded. Every wave works it out for itself.
#pragma once
#include "hip/serving/work.h"

namespace attnkit {

struct Step {
  int first;   // of the tile's keys; past the workgroup's keys after the last tile
  bool masked; // the function has to be applied
  u64 seen;    // bit n: some query sees key `first` + n
};

class VisibleTiles {
  // All heads of the group count, even if the workgroup holds only some of a token's.
  static constexpr int kHeads = MASK_READS_HEAD ? kGroup : 1;

public:
  DEVICE VisibleTiles(const Paged &p, const Work &work)
      : p_(p), work_(work), bounded_(work.keys.begin - kWaveSize * kKeys) {}

  DEVICE Step next() {
    for (;;) {
      while (!shows_) {
        if (bounded_ + kWaveSize * kKeys >= work_.keys.end)
          return {work_.keys.end};
        bound_tiles();
      }
      const int tile = __builtin_ctzll(shows_), first = bounded_ + tile * kKeys;
      shows_ &= shows_ - 1;
      const u64 present = ~0ull >> (64 - lesser(work_.keys.end - first, kKeys));
      const bool masked = hides_ >> tile & 1;
      if (const u64 seen = masked ? evaluate_tile(first, present) : present)
        return {first, masked, seen};
    }
  }

private:
  DEVICE int first_token() const { return work_.row(0).token; }
  DEVICE int last_token() const { return work_.row(kRows - 1).token; }
  DEVICE Pair pair(int head, int token, int key) const {
    return work_.pair(work_.kv_head * kGroup + head, token, key);
  }

  // Each lane looks at one of the next 64 tiles.
  DEVICE void bound_tiles() {
    bounded_ += kWaveSize * kKeys;
    const Captured &captured = p_.captured;
    const int first = bounded_ + pinned(lane_index()) * kKeys, last = work_.keys.end - 1;
    bool shows = false, hides = false;
    _Pragma("nounroll") for (int head = 0; head < kHeads; head++) {
      const auto rows = wave_extremes<RowExtremes>(captured, first_token(), last_token() + 1,
                                                   [&](int token) { return pair(head, token, 0); });
      KeyExtremes keys;
      _Pragma("unroll 4") for (int n = 0; n < kKeys; n++) {
        keys.include(captured, pair(head, 0, lesser(first + n, last)));
      }
      const TileBounds bounds(captured, pair(head, 0, 0), rows, keys);
      shows |= bounds.shows;
      hides |= bounds.hides;
    }
    shows_ = ballot(shows && first <= last);
    hides_ = ballot(hides);
  }

  // Each lane takes a key. The last token is tried first and then the first token, because those
  // two together often see every key, which ends the loop early.
  DEVICE u64 evaluate_tile(int first, u64 present) const {
    const int lane = pinned(lane_index()), key = first + lane;
    const int tokens = last_token() + 1 - first_token();
    u64 seen = 0;
    // A function that indexes a tensor gets no early exit, so that a bad index is always reported.
    _Pragma("nounroll") for (int n = 0; n < tokens && (Hook::kChecksMask || seen != present); n++) {
      const int token = n ? first_token() + n - 1 : last_token();
      const Keys band = work_.seen_by(p_, token);
      const bool in_band = present >> lane & 1 && key >= band.begin && key < band.end;
      _Pragma("nounroll") for (int head = 0; head < kHeads; head++) {
        seen |= ballot(check_visible(p_.captured, pair(head, token, key), in_band));
      }
    }
    return seen;
  }

  const Paged &p_;
  const Work &work_;
  int bounded_; // the first key of bit 0 in these two
  u64 shows_ = 0, hides_ = 0;
};

} // namespace attnkit
