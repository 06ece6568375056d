// Summarises a mask tensor: one wave for each cell of each slice that is really stored.
#include "hip/dense/mask_cells.h"

namespace attnkit {

using Entry = MASK_ENTRY;

struct ScanParams {
  Strided<const Entry> mask;
  u8 *cells; // contiguous
  u32 count, heads, rows, keys;
};

KERNEL(kWaveSize, 1) attnkit_scan_mask(const ScanParams p) {
  const u32 cell = workgroup_index();
  if (cell >= p.count)
    return;
  const u32 across = ceil_div(p.keys, kCell), down = ceil_div(p.rows, kCell);
  const u32 slice = cell / across / down, first_row = cell / across % down * kCell;
  const u32 key = lesser(cell % across * kCell + lane_index(), p.keys - 1);
  const Entry *column = p.mask.slice(slice / p.heads, slice % p.heads) + key * p.mask.key;

  constexpr int kInFlight = 16;
  bool shows = false, alters = false;
  for (u32 row = first_row; row < lesser(first_row + kCell, p.rows); row += kInFlight) {
    UNROLL for (int i = 0; i < kInFlight; i++) {
      const Entry entry = column[lesser(row + i, p.rows - 1) * p.mask.row];
      shows |= !entry_hides(entry);
      alters |= kSame<Entry, u8> ? entry_hides(entry) : entry != Entry(0);
    }
  }
  const u32 flags = (ballot(shows) ? kCellShows : 0) | (ballot(alters) ? kCellAlters : 0);
  if (lane_index() == 0)
    p.cells[cell] = flags;
}

} // namespace attnkit
