// Summarises a mask function as scan_mask.hip does a tensor, over the pairs that the band shows.
//
// A wave takes a square patch of cells, with a lane for each column. Bounds on the function settle
// most cells, and only the others have their pairs evaluated.
#include "common/band.h"
#include "common/segments.h"
#include "hip/dense/mask_cells.h"
#include "hip/functions.h"
#include "hip/offsets.h"

namespace attnkit {

struct ScanParams {
  Strided<u8> cells;
  int cell_log2, patch_cells; // the side of a cell in pairs, and of a patch in cells
  // The grid's sizes. A wave of a long packed sequence takes every `columns`th patch of its row.
  u32 batch, heads, rows, columns;
  Band band; // these three as in `Attention`
  bool bottom_right;
  Offsets offsets;
  Captured captured;
};

// One head of one sequence.
struct Slice {
  int sequence, head;
  Band band;

  DEVICE Pair pair(int row, int key) const { return {sequence, head, row, row + band.offset, key}; }
};

struct Range {
  int begin, end;
};

DEVICE u32 evaluate_cell(const Captured &captured, const Slice &slice, Range rows, Range keys) {
  constexpr int kInFlight = 4;
  bool shows = false, hides = false;
  for (int first_key = keys.begin; first_key < keys.end; first_key += kWaveSize) {
    const int key = first_key + lane_index();
    for (int first_row = rows.begin; first_row < rows.end; first_row += kInFlight) {
      UNROLL for (int i = 0; i < kInFlight; i++) {
        const int row = lesser(first_row + i, rows.end - 1);
        const bool in_band = key >= slice.band.key_begin(row) && key < slice.band.key_end(row);
        const bool visible = check_visible(captured, slice.pair(row, key), in_band);
        shows |= visible;
        hides |= in_band && !visible;
      }
      // A function that indexes a tensor gets no early exit, so that a bad index is always
      // reported.
      if (!Hook::kChecksMask && ballot(shows) && ballot(hides))
        return kCellShows | kCellAlters;
    }
  }
  return (ballot(shows) ? kCellShows : 0) | (ballot(hides) ? kCellAlters : 0);
}

// `cells` is the slice's first, and the patch starts at cell (`top`, `left`).
DEVICE void scan_patch(const ScanParams &p, const Slice &slice, u8 *cells, int top, int left) {
  const Band &band = slice.band;
  const int side = 1 << p.cell_log2;
  const auto range = [&](int cell, int length) {
    return Range{cell * side, lesser((cell + 1) * side, length)};
  };
  const int across = lesser(p.patch_cells, ceil_div(band.kv_len, side) - left);
  const int bottom = lesser(top + p.patch_cells, ceil_div(band.q_len, side));

  const int column = lesser<int>(lane_index(), across - 1);
  const Range keys = range(left + column, band.kv_len);
  KeyExtremes key_extremes;
  for (int n = 0; n < across; n++) {
    const auto [begin, end] = range(left + n, band.kv_len);
    const auto found = wave_extremes<KeyExtremes>(p.captured, begin, end,
                                                  [&](int key) { return slice.pair(0, key); });
    if (n == column)
      key_extremes = found;
  }

  for (int cell_row = top; cell_row < bottom; cell_row++) {
    const Range rows = range(cell_row, band.q_len);
    const auto row_extremes = wave_extremes<RowExtremes>(
        p.captured, rows.begin, rows.end, [&](int row) { return slice.pair(row, 0); });
    const TileBounds bounds(p.captured, slice.pair(0, 0), row_extremes, key_extremes);
    const bool exists = lane_index() < across;
    const bool in_band =
        exists && band.key_begin(rows.begin) < keys.end && band.key_end(rows.end - 1) > keys.begin;
    u32 flags = !in_band ? 0 : bounds.shows ? kCellShows : kCellAlters;
    for (u64 open = ballot(in_band && bounds.shows && bounds.hides); open; open &= open - 1) {
      const int n = __builtin_ctzll(open);
      const u32 found = evaluate_cell(p.captured, slice, rows, range(left + n, band.kv_len));
      flags = n == column ? found : flags;
    }
    if (exists)
      cells[cell_row * p.cells.row + left + column] = flags;
  }
}

KERNEL(kWaveSize, 1) attnkit_scan_function(const ScanParams p) {
  const u32 index = workgroup_index() / p.columns / p.rows;
  if (index >= p.batch * p.heads)
    return;
  const int patch = p.patch_cells << p.cell_log2;
  int patch_row = workgroup_index() / p.columns % p.rows, q_start = 0, k_start = 0;
  Slice slice{int(index / p.heads), int(index % p.heads), p.band};
  if (p.offsets.q) {
    if (p.offsets.are_bad())
      return;
    const Segments q{p.offsets.q, p.offsets.sequences, p.band.q_len};
    const Segments k{p.offsets.k, p.offsets.sequences, p.band.kv_len};
    const int segment = q.segment_of_slot(patch_row, patch);
    if (!q.is_sequence(segment))
      return;
    patch_row -= q.first_slot(segment, patch);
    q_start = q.start(segment);
    k_start = k.start(segment);
    slice.sequence = segment - 1;
    slice.band.q_len = q.length(segment);
    slice.band.kv_len = k.length(segment);
    if (p.bottom_right)
      slice.band.offset = slice.band.kv_len - slice.band.q_len;
  }
  if (patch_row * patch >= slice.band.q_len)
    return;
  u8 *cells = first_cell(p.cells, slice.sequence, slice.head, q_start, k_start, p.cell_log2);
  const int columns = ceil_div(slice.band.kv_len, patch);
  for (int column = workgroup_index() % p.columns; column < columns; column += p.columns)
    scan_patch(p, slice, cells, patch_row * p.patch_cells, column * p.patch_cells);
}

} // namespace attnkit
