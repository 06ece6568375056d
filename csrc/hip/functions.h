// Applies a call's mask and score functions to a tile of scores, in the dense and the paged
// kernels.
//
// backends/hip/functions.py generates <hook.h>, which common/functions.h describes. Below,
// `pair_at(block, part, entry)` gives the query and the key of an entry of the tile.
#pragma once
#include "common/faults.h"
#include "common/functions.h"
#include "hip/mfma.h"

namespace attnkit {

// Takes the place of the general `read_entry`. A load from the constant address space may be shared
// by the whole wave, or moved out of a loop that has barriers.
template <class T>
  requires true
DEVICE T read_entry(const T *entry) {
  return *(const __attribute__((address_space(4))) T *)u64(entry);
}

#include <hook.h>

// The NaN that a score becomes if its function indexes outside a tensor.
constexpr u32 kOutsideScore = 0x7fc0bad1;

// With kInOrder each part is finished before the next, so that fewer loads hold registers at once.
template <bool kInOrder = false, int kBlocks, int kParts, class PairAt, class Change>
DEVICE void update_scores(Registers<Quad, kBlocks, kParts> &s, PairAt pair_at, Change change) {
  UNROLL for (int part = 0; part < kParts; part++) {
    UNROLL for (int i = 0; i < kBlocks * 4; i++) {
      [[clang::always_inline]] s[i / 4][part][i % 4] =
          change(pair_at(i / 4, part, i % 4), s[i / 4][part][i % 4]);
    }
    if constexpr (kInOrder) {
      UNROLL for (int block = 0; block < kBlocks; block++) {
        s[block][part] = pinned(s[block][part]);
      }
      keep_order();
    }
  }
}

// Returns whether this lane has made a kOutsideScore.
template <class Scores, class PairAt>
DEVICE bool apply_score_function(const Captured &captured, Scores &s, PairAt pair_at) {
  bool outside = false;
  update_scores<kHygon>(s, pair_at, [&](const Pair &pair, float score) {
    bool inside;
    score = Hook::change(captured, pair, score, inside);
    outside |= !inside;
    return inside ? score : bits_as<float>(kOutsideScore);
  });
  return outside;
}

template <class Scores, class PairAt>
DEVICE void apply_mask_function(const Captured &captured, Scores &s, PairAt pair_at) {
  update_scores<true>(s, pair_at, [&](const Pair &pair, float score) {
    bool inside;
    return Hook::visible(captured, pair, inside) ? score : -infinity();
  });
}

// Reports a kOutsideScore of a visible pair. Call it once all masks have been applied.
template <class Scores, class PairAt>
DEVICE void report_outside_score(const Captured &captured, Scores s, PairAt pair_at) {
  int row = -1, key = 0;
  update_scores(s, pair_at, [&](const Pair &pair, float score) {
    const bool found = bits_as<u32>(score) == kOutsideScore;
    row = found ? pair.row : row;
    key = found ? pair.key : key;
    return score;
  });
  if (row >= 0)
    report_fault(captured.faults, Entry::kScoreIndex, row, key);
}

// The larger of `largest` and the score function's steepest slope at this lane's scores. That is
// how much the function can magnify an error from flushed denormals (see denormals.h).
template <class Scores, class PairAt>
DEVICE float largest_slope_in(const Captured &captured, Scores s, PairAt pair_at, float largest) {
  update_scores(s, pair_at, [&](const Pair &pair, float score) {
    largest = fast_max(largest, fast_abs(Hook::slope(captured, pair, score)));
    return score;
  });
  return largest;
}

// Whether the mask function shows a pair. A pair that is not `in_band` is hidden anyway, so a bad
// index there is not reported.
DEVICE bool check_visible(const Captured &captured, const Pair &pair, bool in_band) {
  bool inside;
  const bool visible = Hook::visible(captured, pair, inside);
  if (unlikely(in_band && !inside) && captured.faults)
    report_fault(captured.faults, Entry::kMaskIndex, pair.row, pair.key);
  return in_band && visible;
}

// The least and greatest values that the function's bounds need (`RowExtremes` or `KeyExtremes`),
// over `pair_at(n)` for n from `begin` to `end`. Every lane gets the result.
template <class Extremes, class PairAt>
DEVICE Extremes wave_extremes(const Captured &captured, int begin, int end, PairAt pair_at) {
  Extremes extremes;
  if constexpr (!__is_empty(Extremes)) {
    _Pragma("nounroll") for (int first = begin; first < end; first += kWaveSize) {
      extremes.include(captured, pair_at(lesser<int>(first + pinned(lane_index()), end - 1)));
    }
    UNROLL for (u32 flip = 1; flip < kWaveSize; flip *= 2) {
      float words[sizeof(Extremes) / 4];
      __builtin_memcpy(words, &extremes, sizeof(Extremes));
      UNROLL for (float &word : words) { word = exchange(word, flip); }
      extremes.merge(__builtin_bit_cast(Extremes, words));
    }
  }
  return extremes;
}

} // namespace attnkit
