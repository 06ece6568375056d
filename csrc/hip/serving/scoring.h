// From dot products to scores, for rows that each have their own token and head.
#pragma once
#include "hip/serving/visible_tiles.h"
#include "hip/units.h"

namespace attnkit {

class RowScoring {
public:
  DEVICE RowScoring(const Paged &p, const Work &work) : p_(p), work_(work), scale_(p.scale) {
    const int sequence = work.queries.sequence;
    if (kScaleFirst && p.k_scale.data)
      (kSoftcap ? scale_.inner : scale_.outer) *=
          p.q_scale.at(sequence, work.kv_head) * p.k_scale.at(sequence, work.kv_head);
    UNROLL for (int block = 0; block < kBlocks; block++) {
      const Row row = work.row(row_index(block));
      const Keys seen = work.seen_by(p, row.token);
      const int count = greater(lesser(seen.end, work.keys.end) - seen.begin, 0);
      const float slope =
          kAlibi ? p.slopes.at(sequence, row.head) * scale_.from_score<kScaleFirst>() : 0.0f;
      lines_[block] = {row.token, row.head, seen.begin, u32(count), slope};
    }
  }

  DEVICE Units units() const { return Units::of<kScaleFirst>(scale_); }

  // The largest slope so far of a score with respect to its dot product.
  DEVICE float dot_scale() const {
    const float scale = kSoftcap ? scale_.inner * scale_.outer : scale_.outer;
    return kTracksSlope ? scale * line_max(largest_slope_) : scale;
  }

  // A hidden pair ends as -inf, whatever it was.
  DEVICE void apply(Scores &s, Step step) {
    const int first = step.first;
    const auto pair_at = [&](int block, int part, int entry) {
      return work_.pair(lines_[block].head, lines_[block].token, key_at(first, part, entry));
    };
    update(s, first, [&](float dot, const Line &, int) {
      return scale_.scaled<kScaleFirst>(scale_.cap<kSoftcap>(dot));
    });
    if constexpr (kAlibi)
      update(s, first, [&](float score, const Line &line, int key) {
        const float gap = line.token + work_.offset() - key;
        return score - line.slope * (kAlibiSqrt ? fast_sqrt(fast_max(gap, 0)) : fast_abs(gap));
      });
    if (kQqBias && first + kKeys > work_.offset())
      update(s, first, [&](float score, const Line &line, int key) {
        return with_bias(score, line.token, key - work_.offset());
      });
    if constexpr (kTracksSlope)
      largest_slope_ = largest_slope_in(p_.captured, s, pair_at, largest_slope_);
    const bool outside = Hook::kScore && apply_score_function(p_.captured, s, pair_at);
    if (Hook::kMask && step.masked)
      apply_mask_function(p_.captured, s, pair_at);
    const bool edge =
        first < work_.common.begin || first + kKeys > lesser(work_.common.end, work_.keys.end);
    if (__builtin_expect(edge, false))
      update(s, first, [](float score, const Line &line, int key) {
        return u32(key - line.begin) < line.count ? score : -infinity();
      });
    if (Hook::kChecksScore && unlikely(ballot(outside)))
      report_outside_score(p_.captured, s, pair_at);
  }

private:
  static constexpr bool kTracksSlope = kFlushes<Input> && Hook::kHasSlope;

  struct Line {
    int token, head, begin;
    u32 count; // of the keys that it sees, from `begin`
    float slope;
  };

  DEVICE static int key_at(int first, int part, int entry) {
    return first + 4 * lane_group() + kLines * part + entry;
  }

  template <class Change> DEVICE void update(Scores &s, int first, Change change) const {
    UNROLL for (int i = 0; i < kBlocks * kKeys / 4; i++) {
      const int block = i / (kKeys / 4), part = i % (kKeys / 4) / 4, entry = i % 4;
      const int key = key_at(first, part, entry);
      [[clang::always_inline]] s[block][part][entry] =
          change(s[block][part][entry], lines_[block], key);
    }
  }

  DEVICE float with_bias(float score, u32 token, u32 new_key) const {
    const u32 size = p_.qq_size;
    const bool inside = new_key < size;
    const float bias = p_.qq_bias[inside ? u64(token) * size + new_key : 0];
    const float biased = mask_hides(bias, -infinity())
                             ? -infinity()
                             : score + bias * scale_.from_score<kScaleFirst>();
    return inside ? biased : score;
  }

  const Paged &p_;
  const Work &work_;
  ScoreScale scale_;
  Line lines_[kBlocks];
  float largest_slope_ = 0;
};

} // namespace attnkit
