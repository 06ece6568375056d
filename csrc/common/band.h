// Which keys a row sees by position alone, and which tiles that makes empty, partial or full.
#pragma once
#include "common/platform.h"

namespace attnkit {

// Tiles [begin, end) hold a visible pair. Of those, [full_begin, full_end) hold nothing else.
struct TileRange {
  int begin, end, full_begin, full_end;

  DEVICE int count() const { return greater(end - begin, 0); }
  DEVICE bool is_full(int tile) const { return tile >= full_begin && tile < full_end; }
};

// Row i is at position i + offset, and sees from `left` keys before it to `right` keys after it.
// An open side is 2^30; lengths and |offset| are at most 2^28, so that nothing overflows.
struct Band {
  int q_len, kv_len, offset, left, right;

  DEVICE int key_begin(int row) const { return clamp(row + offset - left, 0, kv_len); }
  DEVICE int key_end(int row) const { return clamp(row + offset + right + 1, 0, kv_len); }
  DEVICE int row_begin(int key) const { return clamp(key - offset - right, 0, q_len); }
  DEVICE int row_end(int key) const { return clamp(key - offset + left + 1, 0, q_len); }

  // The key tiles of rows [row, row + rows). Rows past q_len are ignored.
  template <int kTile> DEVICE TileRange key_tiles(int row, int rows) const {
    const int last = lesser(row + rows, q_len) - 1;
    return tiles<kTile>(key_begin(row), key_end(last), key_begin(last), key_end(row));
  }

  // The row tiles of keys [key, key + keys). Keys past kv_len are ignored.
  template <int kTile> DEVICE TileRange row_tiles(int key, int keys) const {
    const int last = lesser(key + keys, kv_len) - 1;
    return tiles<kTile>(row_begin(key), row_end(last), row_begin(last), row_end(key));
  }

private:
  template <int kTile>
  DEVICE static TileRange tiles(u32 any_begin, u32 any_end, u32 all_begin, u32 all_end) {
    const int begin = any_begin / kTile;
    const int end = any_begin < any_end ? (any_end + kTile - 1) / kTile : begin;
    return {begin, end, int((all_begin + kTile - 1) / kTile), int(all_end / kTile)};
  }
};

} // namespace attnkit
