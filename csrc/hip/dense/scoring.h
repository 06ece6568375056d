// From dot products to scores, and dropout: the same for the forward and the backward kernels.
#pragma once
#include "common/dropout.h"
#include "hip/dense/tile_iterator.h"
#include "hip/units.h"

namespace attnkit {

template <Side kHeldSide> class Scoring {
  static constexpr bool kHoldsKeys = kHeldSide == Side::kKeys;
  // Whether the scores go through `pinned`. Without it, these variants need about 30 more registers
  // across the branch that applies the mask.
  static constexpr bool kPinsScores = kHygon ? kHasCells : kMask && !kScaleFirst;
  static constexpr bool kTracksSlope = kForward && kFlushes<Input> && Hook::kHasSlope;

  static_assert(kScaleFirst || !(kAlibi || kFloatMask || Hook::kScore));

public:
  // `dot_factor` multiplies the dot products, and needs kScaleFirst unless it is 1.
  template <class Params>
  DEVICE Scoring(const Params &p, const Work<kHeldSide> &work, int q_head, float dot_factor = 1)
      : p_(p), captured_(p.captured), work_(work), head_(q_head), scale_(p.scale) {
    (kSoftcap ? scale_.inner : scale_.outer) *= dot_factor;
    if constexpr (kAlibi)
      slope_ = p.slopes.at(work.sequence, q_head);
    if constexpr (kMask)
      mask_ = p.mask.slice(work.sequence, q_head);
    if constexpr (kFloatMask)
      mask_scale_ = p.mask_scale ? p.mask_scale[q_head] : 1.0f;
    if constexpr (kDropout)
      dropout_ = Dropout(p.seed + (p.seed_address ? *p.seed_address : 0), work.sequence, q_head,
                         p.drop_below);
  }

  DEVICE Units units() const { return Units::of<kScaleFirst>(scale_); }
  DEVICE float mask_scale() const { return mask_scale_; }

  DEVICE const Captured &captured() const { return captured_; }
  // The score function's steepest slope so far. Only a forward pass with kFlushes tracks it.
  DEVICE float largest_slope() const { return kTracksSlope ? line_max(largest_slope_) : 1.0f; }

  // The query and the key of each entry of `Scores`. Held lines past the end repeat the last.
  DEVICE auto pairs(Step step, u32 thread = thread_index()) const {
    return [=, this](int block, int part, int entry) {
      const int held =
          lesser<int>(work_.first + held_index(block, thread), work_.held_length() - 1);
      const int streamed = step.first + streamed_index(part, entry, thread);
      const int row = kHoldsKeys ? streamed : held, key = kHoldsKeys ? held : streamed;
      return Pair{work_.sequence, head_, row, row + work_.band.offset, key};
    };
  }

  // What the score function gets.
  DEVICE float scaled(float capped) const { return scale_.scaled<kScaleFirst>(capped); }

  // Whether the next two leave the dot products as they are, except in a step that hides pairs.
  static constexpr bool kPlain = !kSoftcap && !kScaleFirst && !kMask;
  DEVICE static bool hides_pairs(Step step) { return step.edge || (Hook::kMask && step.masked); }

  DEVICE void cap(Scores &s) const {
    for_each_score([&](int block, int part, int entry) {
      s[block][part][entry] = scale_.cap<kSoftcap>(s[block][part][entry]);
    });
  }

  // Applies the biases, the score function and the masks, after `cap`. A hidden pair ends as -inf,
  // whatever it was.
  DEVICE void bias_and_hide(Scores &s, Step step) const {
    for_each_score([&](int block, int part, int entry) {
      const float score = scaled(s[block][part][entry]);
      s[block][part][entry] = kPinsScores ? pinned(score) : score;
    });
    if constexpr (kAlibi)
      add_alibi(s, step);
    if constexpr (kTracksSlope)
      largest_slope_ = largest_slope_in(captured_, s, pairs(step), largest_slope_);
    const bool outside = Hook::kScore && apply_score_function(captured_, s, pairs(step));
    if (kMask && step.masked)
      apply_mask(s, step);
    if (Hook::kMask && step.masked)
      apply_mask_function(captured_, s, pairs(step, pinned(thread_index())));
    if (unlikely(step.edge))
      hide_outside_band(s, step);
    if (kForward && Hook::kChecksScore && unlikely(ballot(outside)))
      report_outside_score(captured_, s, pairs(step, pinned(thread_index())));
  }

  // A part of `Scores`, with zeros for the entries that dropout drops.
  DEVICE Quad drop(Step step, int block, int part, Quad x) const {
    if constexpr (kDropout) {
      const u32 held = work_.first + held_index(block);
      UNROLL for (int entry = 0; entry < 4; entry++) {
        const u32 streamed = step.first + streamed_index(part, entry);
        const bool kept = dropout_.keeps(dropout_.row_hash(kHoldsKeys ? streamed : held),
                                         dropout_.key_hash(kHoldsKeys ? held : streamed));
        x[entry] = kept ? x[entry] : 0.0f;
      }
    }
    return x;
  }

private:
  DEVICE void add_alibi(Scores &s, Step step) const {
    const int shift = work_.first - step.first + (kHoldsKeys ? -1 : 1) * work_.band.offset;
    const float gap = shift + int(held_index(0) - streamed_index(0, 0));
    for_each_score([&](int block, int part, int entry) {
      const float distance = fast_abs(gap + float(kLines * (block - part) - entry));
      s[block][part][entry] = fast_fma(-slope_, distance, s[block][part][entry]);
    });
  }

  DEVICE void hide_outside_band(Scores &s, Step step) const {
    const Band &band = work_.band;
    UNROLL for (int block = 0; block < kBlocks; block++) {
      const int line = work_.first + held_index(0, pinned(thread_index())) + kLines * block;
      const int begin = kHoldsKeys ? band.row_begin(line) : band.key_begin(line);
      const int end = kHoldsKeys ? band.row_end(line) : band.key_end(line);
      const u32 count = line < work_.held_length() ? greater(end - begin, 0) : 0;
      const u32 into = step.first + streamed_index(0, 0, pinned(thread_index())) - begin;
      UNROLL for (int i = 0; i < kStreamed / 4; i++) {
        const float score = s[block][i / 4][i % 4];
        s[block][i / 4][i % 4] = into + i / 4 * kLines + i % 4 < count ? score : -infinity();
      }
    }
  }

  // Lines past either end read the last one instead: the band hides them.
  DEVICE void apply_mask(Scores &s, Step step) const {
    using Four = Vector<MaskEntry, 4>;
    const i64 held_stride = kHoldsKeys ? p_.mask.key : p_.mask.row;
    const i64 streamed_stride = kHoldsKeys ? p_.mask.row : p_.mask.key;
    const int last = work_.streamed_length() - 1;
    const bool quads = !kHoldsKeys && p_.mask_has_quads && step.first + kStreamed - 1 <= last;
    UNROLL for (int block = 0; block < kBlocks; block++) {
      const int held = work_.first + held_index(0, pinned(thread_index())) + kLines * block;
      const MaskEntry *line = mask_ + lesser(held, work_.held_length() - 1) * held_stride;
      const int first = step.first + streamed_index(0, 0, pinned(thread_index()));
      Four entries[kStreamed / kLines] = {}; // else the last tile's would stay in registers
      if (quads) {
        UNROLL for (int part = 0; part < kStreamed / kLines; part++) {
          entries[part] = *reinterpret_cast<const Four *>(line + first + kLines * part);
        }
      } else {
        UNROLL for (int i = 0; i < kStreamed / 4; i++) {
          entries[i / 4][i % 4] =
              line[lesser(first + i / 4 * kLines + i % 4, last) * streamed_stride];
        }
      }
      UNROLL for (int i = 0; i < kStreamed / 4; i++) {
        const MaskEntry entry = entries[i / 4][i % 4];
        float score = s[block][i / 4][i % 4];
        if constexpr (kFloatMask)
          score = fast_fma(float(entry), mask_scale_, score);
        s[block][i / 4][i % 4] = entry_hides(entry) ? -infinity() : score;
      }
    }
  }

  const Attention &p_;
  const Captured &captured_;
  const Work<kHeldSide> &work_;
  int head_;
  mutable float largest_slope_ = 0;
  ScoreScale scale_;
  float slope_, mask_scale_;
  const MaskEntry *mask_;
  Dropout dropout_;
};

} // namespace attnkit
