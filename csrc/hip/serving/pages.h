// Brings tiles of keys from their pages, through registers, into LDS.
//
// Every row has its own address, so any page size works and a tile may start anywhere. Memory that
// holds no visible key may contain NaN, so it is never read. Instead, rows past the last key repeat
// that key, a key that the mask function hides from all queries repeats a visible one, and channels
// past a row's end repeat its last ones.
#pragma once
#include "hip/serving/visible_tiles.h"

namespace attnkit {

// A few adjacent lanes copy a strip of one row.
constexpr int kStripBytes = kStrip * sizeof(Stored);
constexpr int kRowLanes = kThreads / kKeys > kStripBytes / 16 ? kThreads / kKeys : kStripBytes / 16;
constexpr int kLaneBytes = kStripBytes / kRowLanes;
constexpr int kPassRows = kThreads / kRowLanes, kPasses = kKeys / kPassRows;

DEVICE u32 row_in_pass() {
  const u32 row = thread_index() / kRowLanes;
  // With an FP8 tile, one LDS cycle writes the strips of two rows. Rows r and r + 4 lie in
  // different banks, so adjacent lanes are given those.
  return sizeof(Input) == 1 ? (row & ~7) | (row >> 1 & 3) | (row & 1) * 4 : row;
}

// The scale of a packed cache's channel. A byte is an exponent: 0 stands for 2^-127, which is
// subnormal, and 255 for NaN.
DEVICE u32 packed_scale(const u8 *scales, u32 channel) {
  const u32 group = channel / greater(kScaleGroup, 1);
  return kScaleBytes == 4 ? reinterpret_cast<const u32 *>(scales)[group] : scales[group];
}
DEVICE float scale_value(u32 stored) {
  if (kScaleBytes != 1)
    return bits_as<float>(stored);
  return bits_as<float>(stored == 0xff ? ~0u : greater(stored << 23, 1u << 22));
}

// This thread's share of a tile of one pool, in registers between the load and the store to LDS.
// The pool has kDim channels of type `From`, and the tile has kTileDim. With kScaled, the values
// are multiplied by the scales that are stored with them.
template <int kDim, class From, bool kScaled, int kTileDim = kDim> class StagedTile {
  using Tile = PoolTile<kTileDim>;
  static constexpr int kStrips = kWidth<kDim> / kStrip;
  static constexpr int kLaneChannels = kLaneBytes / sizeof(Stored);
  static constexpr int kBytes = kLaneChannels * sizeof(From);
  using Share = Words<kBytes>;
  typedef Share LooseShare __attribute__((aligned(kAligned ? lesser(kBytes, 16) : 4)));

public:
  DEVICE void fetch(const Pool &pool, const Pool &scales, int head, int pass, u32 page, u32 slot) {
    const auto row_of = [&](const Pool &of) {
      return of.data + head * of.head_stride + (page * of.page_stride + slot * of.slot_stride);
    };
    const u8 *row = row_of(pool);
    constexpr u32 kLast = kDim * sizeof(From) - kBytes;
    UNROLL for (int strip = 0; strip < kStrips; strip++) {
      const u32 byte = strip * kStrip * sizeof(From) + thread_index() % kRowLanes * kBytes;
      words_[pass][strip] = *reinterpret_cast<const LooseShare *>(row + lesser(byte, kLast));
      if constexpr (kScaled)
        scales_[pass][strip] = kPacked ? packed_scale(row_of(scales), byte)
                                       : *reinterpret_cast<const u32 *>(row_of(scales));
    }
  }

  DEVICE void land(LdsPointer tile) const {
    UNROLL for (int i = 0; i < kPasses * kStrips; i++) { store(tile, i / kStrips, i % kStrips); }
  }

private:
  DEVICE void store(LdsPointer tile, int pass, int strip) const {
    const Share words = words_[pass][strip];
    if constexpr (kSame<From, Input> && kBytes <= 16) {
      lds_at<Share>(place(tile, pass, strip, 0)) = words;
    } else {
      UNROLL for (int chunk = 0; chunk < kLaneChannels / 8; chunk++) {
        lds_at<Fragment>(place(tile, pass, strip, 16 * chunk)) =
            eight_channels(words, chunk, scales_[pass][strip]);
      }
    }
  }

  DEVICE static Fragment eight_channels(Share words, int chunk, const u32 &scale) {
    if constexpr (kSame<From, Input>) {
      return chunk ? words.hi : words.lo;
    } else {
      const u32 low = words[2 * chunk], high = words[2 * chunk + 1];
      if constexpr (kScaled) {
        const auto first = narrow<Input>(From::floats(low) * scale_value(scale));
        const auto second = narrow<Input>(From::floats(high) * scale_value(scale));
        return {first[0], first[1], second[0], second[1]};
      } else {
        return {From::template widen<Input, false>(low), From::template widen<Input, true>(low),
                From::template widen<Input, false>(high), From::template widen<Input, true>(high)};
      }
    }
  }

  // Whole periods stay outside the permutation, so that they become the instruction's immediate.
  DEVICE static LdsPointer place(LdsPointer tile, int pass, int strip, int within) {
    constexpr int kPanel = Tile::kPanelWidth;
    const int ahead = pass * kPassRows * kPanel, in_period = ahead % Tile::kPeriod;
    const int first = strip * kStrip * sizeof(Input);
    const u32 byte =
        first % kPanel + thread_index() % kRowLanes * kLaneChannels * sizeof(Input) + within;
    return tile + Tile::permute(in_period + row_in_pass() * kPanel + byte) +
           (first / kPanel * Tile::kPanelBytes + ahead - in_period);
  }

  Share words_[kPasses][kStrips];
  u32 scales_[kPasses][kStrips];
};

// One packed format has no bfloat16 channels. Its second pool is only a stand-in for a rope part.
constexpr bool kWideSecond = kPacked && (kScaleBytes == 4 || kCodedDim < kFirstDim);
using FirstStaged = StagedTile<kPacked ? kCodedDim : kFirstDim, Stored, kStoredScales, kFirstDim>;
using SecondStaged = StagedTile<kSecondDim, __type_pack_element<kWideSecond, Stored, Input>,
                                kStoredScales && !kPacked>;

constexpr u32 kNoColumn = ~0u;

// Whether any lane of the workgroup has found a bad column of the table, which it then reports.
DEVICE bool report_bad_page(const Paged &p, const Work &work, u32 column, LdsPointer lds) {
  if (unlikely(column != kNoColumn))
    p.report(Entry::kBlockTable, work.queries.sequence, column);
  return workgroup_any<kWaves>(column != kNoColumn, lds);
}

// Whether the table gives a key of this workgroup a page outside the pool, which it then reports.
// The workgroup must have at least one key.
DEVICE bool has_bad_page(const Paged &p, const Work &work, LdsPointer lds) {
  constexpr u32 kInFlight = kPageSize < 16 ? 4 : 1;
  const int *table = p.cache.table + work.queries.sequence * p.cache.table_stride;
  const u32 last = u32(work.start + work.keys.end - 1) / kPageSize;
  u32 bad = kNoColumn;
  for (u32 first = u32(work.start + work.keys.begin) / kPageSize; first <= last;
       first += kInFlight * kThreads) {
    UNROLL for (u32 i = 0; i < kInFlight; i++) {
      const u32 column = lesser(first + i * kThreads + thread_index(), last);
      bad = lesser(bad, u32(table[column]) < p.cache.pages ? kNoColumn : column);
    }
  }
  return report_bad_page(p, work, bad, lds);
}

// With prefetch, page numbers are loaded two tiles ahead of the arithmetic, and keys one tile
// ahead.
class PageStream {
public:
  struct Tiles {
    KeyTile keys;
    ValueTile values;
  };

  // The workgroup must have at least one key. With a mask function, `first` is the first step that
  // `visible` gave and must hold such a key, and the pool must not be empty. Without a mask
  // function, the caller must have checked all the page numbers.
  DEVICE PageStream(const Cache &cache, const Work &work, VisibleTiles &visible, Step first,
                    LdsPointer lds)
      : cache_(cache), work_(work), visible_(visible),
        table_(cache.table + work.queries.sequence * cache.table_stride), lds_(lds),
        head_(work.kv_head), next_(work.start + first.first), last_(work.start + work.keys.end - 1),
        seen_(first.seen), looked_up_(first) {
    look_up();
    if constexpr (kPrefetch)
      fetch();
  }

  // The step that the next `advance` is for, given the last one's.
  DEVICE Step after(Step step) const {
    return !Hook::kMask ? Step{step.first + kKeys} : kPrefetch ? fetched_ : looked_up_;
  }

  // With a mask function: a column of the table that this lane has found bad, or else kNoColumn.
  DEVICE u32 bad_column() const { return bad_column_; }

  DEVICE Tiles advance() {
    if constexpr (!kPrefetch)
      fetch();
    barrier();
    const LdsPointer second = lds_ + PoolTile<kFirstDim>::kBytes;
    first_.land(lds_);
    second_.land(second);
    // A strip is a panel, and the last panel of a tile is laid out as a tile of one.
    if constexpr (kPacked && kCodedDim < kFirstDim)
      second_.land(second - PoolTile<kSecondDim>::kBytes);
    // Before the barrier, so that memory is busy while this wave waits for the others.
    if constexpr (kPrefetch)
      fetch();
    barrier();
    return {KeyTile(lds_), ValueTile(kLatent ? lds_ : second)};
  }

private:
  DEVICE u32 slot(int pass) const {
    if constexpr (Hook::kMask) {
      const u32 row = pass * kPassRows + row_in_pass();
      return next_ + (seen_ >> row & 1 ? row : __builtin_ctzll(seen_));
    }
    return lesser(next_ + pass * kPassRows + row_in_pass(), last_);
  }

  DEVICE void look_up() {
    UNROLL for (int pass = 0; pass < kPasses; pass++) {
      pages_[pass] = table_[kListsSlots ? slot(pass) : slot(pass) / kPageSize];
    }
  }

  DEVICE void fetch() {
    // First, since the function's own loads would have to wait for the tile's.
    if constexpr (Hook::kMask) {
      fetched_ = looked_up_;
      looked_up_ = visible_.next();
    }
    keep_order();
    UNROLL for (int pass = 0; pass < kPasses; pass++) {
      u32 page = kListsSlots ? u32(pages_[pass]) / kPageSize : pages_[pass];
      if (Hook::kMask && page >= cache_.pages) {
        bad_column_ = lesser(bad_column_, slot(pass) / kPageSize);
        page = 0;
      }
      const u32 in_page = (kListsSlots ? pages_[pass] : slot(pass)) % kPageSize;
      first_.fetch(cache_.first, cache_.first_scales, head_, pass, page, in_page);
      second_.fetch(cache_.second, cache_.second_scales, head_, pass, page, in_page);
    }
    if constexpr (!Hook::kMask) {
      next_ += kKeys;
    } else if (looked_up_.seen) { // after the last tile, that one is fetched again
      next_ = work_.start + looked_up_.first;
      seen_ = looked_up_.seen;
    }
    look_up();
    keep_order();
  }

  const Cache &cache_;
  const Work &work_;
  VisibleTiles &visible_;
  const int *table_;
  LdsPointer lds_;
  int head_;
  u32 next_, last_; // slots of the sequence
  // With a mask function only.
  u64 seen_; // among the keys from `next_` on
  Step looked_up_, fetched_;
  u32 bad_column_ = kNoColumn;

  int pages_[kPasses];
  FirstStaged first_;
  SecondStaged second_;
};

} // namespace attnkit
