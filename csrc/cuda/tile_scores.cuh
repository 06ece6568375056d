// Turns one warpgroup's tile of dot products into scores: softcap, biases, a score function,
// hiding and dropout.
// The tile's rows are the block's own axis, so in the dK and dV passes it is transposed.
#pragma once
#include "cuda/mask_entries.cuh"
#include "cuda/producer.cuh"
#include "cuda/slots.cuh"
#include "cuda/tile_softmax.cuh"

namespace attnkit {

using ScoreTile = Accumulator<Config::kStreamedRows>;
using ScoreFragments = Fragments<Config::Element, Config::kStreamedRows>;
// With Config::kStagedMask, a tile of a bias in the queries' dtype.
using MaskTile = SharedTile<Config::kOwnRows, Config::kStreamedRows>;

#define FOR_EACH_SCORE(half, slot)                                                                 \
  FOR_UNROLLED (slot, ScoreTile::kSlots)                                                           \
    FOR_UNROLLED (half, 2)

// In this order the assembler turns a word into predicates seven at a time.
DEVICE void fill_outside(const SlotBits (&slots)[2], float fill, ScoreTile &tile) {
  FOR_UNROLLED (half, 2)
    FOR_UNROLLED (slot, ScoreTile::kSlots)
      tile.at(half, slot) = slots[half] & SlotBits(1) << slot ? tile.at(half, slot) : fill;
}

// Where no key follows its row, ALiBi is linear in the key, and the softmax adds it for less.
constexpr bool kDefersAlibi = Config::kAlibi && !Config::kScaleFirst;

// A score function has the other options on scores inside it.
static_assert(!Hook::kScore ||
              (Config::kScaleFirst && !Config::kSoftcap && !Config::kAlibi && !Config::kFloatMask));

class TileScores {
  static constexpr int kMaskRegisters = Config::kValueDim <= 64 && !Config::kOwnsKeys ? 32 : 4;
  static constexpr int kHashes = ceil_div(ScoreTile::kSlots, 8);
  // Wide dK and dV leave no registers to hold dropout's hashes while the matmuls run.
  static constexpr bool kHashesLate =
      Config::kDropout && Config::kOwnsKeys && Config::kHeadDim > 64;
  struct Hashes {
    u32 own[2], streamed[kHashes];
  };

public:
  // Construct this while the dot products are still being computed: it loads from global memory.
  DEVICE TileScores(const Scoring &scoring, const Mask &mask, const MaskTiles &tiles,
                    const Captured &captured, const Work &work, const Step &step, int group,
                    const MaskTile *staged = nullptr)
      : scoring_(scoring), mask_(mask), captured_(captured), work_(work), step_(step),
        group_(group), staged_(staged) {
    FOR_UNROLLED (half, 2)
      visible_[half] = ~SlotBits(0);
    if (Hook::kMask && __builtin_expect(step_.flags & kNoBits, false)) {
      SlotBits outside;
      FOR_UNROLLED (half, 2)
        visible_[half] =
            mask_function_slots<1>(captured, work, step_.head, own(half), step_.first, outside);
    } else if (Config::kPadding && (step_.flags & kNoBits)) {
      read_padding();
    } else if (Config::kMask && !Hook::kMask && __builtin_expect(step_.flags & kNoBits, false)) {
      if constexpr (Config::kFloatMask)
        with_float_entries(mask, [&](const auto *entries) { read_visible(entries); });
      else
        read_visible(static_cast<const BoolEntry *>(mask.entries));
    } else if (Config::kMask && (step_.flags & kHoles)) {
      const auto *words = static_cast<const MaskWord<Config::kStreamedRows> *>(tiles.bits) +
                          i64(step_.mask_tile) * Config::kOwnRows * 4;
      FOR_UNROLLED (half, 2)
        visible_[half] = words[tile_row(half) * 4 + threadIdx.x % 4];
    }
    if constexpr (Config::kDropout && !kHashesLate)
      hashes_ = dropout_hashes();
  }

  DEVICE bool is_plain() const { return !step_.flags; }
  DEVICE bool is_visible(int half, int slot) const { return visible_[half] & SlotBits(1) << slot; }
  DEVICE int own(int half) const { return work_.first + tile_row(half); }
  DEVICE int first_streamed() const { return step_.first; }
  DEVICE int last_row() const { return work_.band.q_len - 1; }
  DEVICE int streamed(int slot) const { return step_.first + thread_column() + slot_column(slot); }

  DEVICE Pair pair(int half, int slot) const {
    return pair_at(work_, step_.head, own(half), streamed(slot));
  }

  // Leaves what `slope` takes: the softcap's tanh, or the score function's argument.
  DEVICE void cap(ScoreTile &scores) const {
    FOR_EACH_SCORE (half, slot) {
      const float dot = scores.at(half, slot);
      scores.at(half, slot) = Hook::kScore ? scoring_.scale.scaled<true>(dot)
                                           : scoring_.scale.cap<Config::kSoftcap>(dot);
    }
  }

  // The derivative of the final score by the scaled dot product.
  DEVICE float slope(int half, int slot, float capped) const {
    return Config::kSoftcap ? 1.0f - capped * capped
                            : Hook::slope(captured_, pair(half, slot), capped);
  }

  // After `cap`. The score is then the entry times `to_score()`, and -inf if
  // hidden.
  // If `is_special`, `special()` follows. A plain tile passes both with one branch.
  template <bool kReports = false, class Special>
  DEVICE void bias_and_hide(ScoreTile &scores, bool is_special, Special special) {
    SlotBits outside[2];
    if constexpr (Hook::kScore)
      is_special |= change<kReports>(scores, outside);
    else
      FOR_EACH_SCORE (half, slot)
        scores.at(half, slot) = scoring_.scale.scaled<Config::kScaleFirst>(scores.at(half, slot));
    if constexpr (Config::kAlibi && !kDefersAlibi)
      add_alibi(scores);
    if (is_plain() & !is_special)
      return;
    if (!Config::kMask || (step_.flags & kBandEdge))
      FOR_UNROLLED (half, 2)
        visible_[half] &= band_slots(work_, own(half), step_.first);
    if (Config::kFloatMask && (step_.flags & kBiased))
      is_staged() ? add_staged(scores) : add_mask(scores);
    if (!Config::kStagedMask || step_.flags != kBiased)
      fill_outside(visible_, -infinity(), scores);
    if (__builtin_expect(is_special, false)) {
      if constexpr (kReports)
        report(scores, outside);
      special();
    }
  }
  // For the forward pass, which reports a score function's bad indices.
  DEVICE void bias_and_hide(ScoreTile &scores) {
    bias_and_hide<Hook::kChecksScore>(scores, false, [] {});
  }

  DEVICE float to_score() const { return scoring_.scale.to_score<Config::kScaleFirst>(); }
  DEVICE float to_log2() const { return scoring_.scale.to_log2<Config::kScaleFirst>(); }
  DEVICE float from_score() const { return scoring_.scale.from_score<Config::kScaleFirst>(); }

  // With kDefersAlibi, what the entries still lack.
  DEVICE LinearBias deferred_bias() const { return {to_score(), step_.slope, distance()}; }

  // Calls `visit(half, slot, kept)` with whether dropout keeps each weight.
  template <class Visit> DEVICE void for_each_draw(Visit visit) const {
    const Hashes hashes = kHashesLate ? dropout_hashes() : hashes_;
    FOR_UNROLLED (slot, ScoreTile::kSlots) {
      const u32 hash = Config::kDropout ? from_quad(hashes.streamed[slot / 8], slot % 8) : 0;
      FOR_UNROLLED (half, 2)
        visit(half, slot, !Config::kDropout || step_.dropout.keeps(hashes.own[half], hash));
    }
  }
  DEVICE void drop(ScoreFragments &weights) const {
    for_each_draw([&](int half, int slot, bool kept) {
      if (!kept)
        weights.at(half, slot / 2) &= slot % 2 ? 0x0000ffff : 0xffff0000;
    });
  }

  // Calls `visit(slot, entry)` with the address of each entry of a mask-shaped tensor. Only a
  // visible one is sure to exist.
  template <class Entry, class Visit>
  DEVICE void for_each_entry(const Mask &tensor, Entry *entries, int half, Visit visit) const {
    const i64 stride = Config::kOwnsKeys ? tensor.row_stride : tensor.key_stride;
    const int row = Config::kOwnsKeys ? streamed(0) : own(half);
    const int key = Config::kOwnsKeys ? own(half) : streamed(0);
    Entry *entry = entries + tensor.index(work_.batch, step_.head, row, key);
    FOR_UNROLLED (slot, ScoreTile::kSlots) {
      // Or the compiler works out all the addresses first, beside entries of two registers each.
      if constexpr (sizeof(Entry) == 8)
        asm volatile("" : "+l"(entry));
      visit(slot, entry);
      entry += stride * (slot_column(slot + 1) - slot_column(slot));
    }
  }

  DEVICE float mask_scale() const {
    return mask_.head_scales ? mask_.head_scales[step_.head] : 1.0f;
  }

private:
  DEVICE int tile_row(int half) const { return group_ * kGroupRows + thread_row(half); }

  // From the row's position to the key, or back if transposed, for the thread's first entry.
  DEVICE float distance() const {
    const int offset = Config::kOwnsKeys ? work_.band.offset : -work_.band.offset;
    return float(streamed(0) - own(0) + offset);
  }

  // The warp's eight quads have the same slots, and share out the hashing of them.
  DEVICE Hashes dropout_hashes() const {
    Hashes hashes;
    const Dropout &rule = step_.dropout;
    FOR_UNROLLED (half, 2)
      hashes.own[half] = Config::kOwnsKeys ? rule.key_hash(own(half)) : rule.row_hash(own(half));
    FOR_UNROLLED (i, kHashes) {
      const int index = streamed(8 * i) + slot_column(lane_index() / 4);
      hashes.streamed[i] = Config::kOwnsKeys ? rule.row_hash(index) : rule.key_hash(index);
    }
    return hashes;
  }

  DEVICE void add_alibi(ScoreTile &scores) const {
    const float start = distance();
    FOR_EACH_SCORE (half, slot)
      scores.at(half, slot) =
          fast_fma(step_.slope, -fabsf(start + diagonal(half, slot)), scores.at(half, slot));
  }

  // From a bool mask that is the same for all rows.
  DEVICE void read_padding() {
    const u8 *entries =
        static_cast<const u8 *>(mask_.entries) + mask_.index(work_.batch, step_.head, 0, 0);
    const auto keeps = [&](int key) {
      return entries[lesser(key, work_.band.kv_len - 1) * mask_.key_stride] != 0;
    };
    if constexpr (Config::kOwnsKeys) {
      FOR_UNROLLED (half, 2)
        visible_[half] = keeps(own(half)) ? ~SlotBits(0) : 0;
    } else {
      SlotBits slots = 0;
      FOR_UNROLLED (run, ceil_div(Config::kStreamedRows, 32)) {
        const u32 keys = __ballot_sync(kAllLanes, keeps(step_.first + 32 * run + lane_index()));
        // The product gathers the two low bits of each byte in the top byte.
        slots |= SlotBits((keys >> thread_column() & 0x03030303u) * 0x01041040u >> 24) << 8 * run;
      }
      visible_[0] = visible_[1] = slots;
    }
  }

  // From any mask tensor, an entry at a time.
  template <class Entry> DEVICE void read_visible(const Entry *entries) {
    FOR_UNROLLED (half, 2) {
      visible_[half] = 0;
#pragma unroll 1
      for (int slot = 0; slot < ScoreTile::kSlots; ++slot) {
        const Pair at = pair(half, slot);
        const i64 index = mask_.index(at.batch, at.head, lesser(at.row, last_row()),
                                      lesser(at.key, work_.band.kv_len - 1));
        visible_[half] |= SlotBits(!entries[index].hides()) << slot;
      }
    }
  }

  // Runs the score function. With kReports, returns whether an index left its tensor.
  template <bool kReports> DEVICE bool change(ScoreTile &scores, SlotBits (&outside)[2]) const {
    outside[0] = outside[1] = 0;
    Pair first = pair(0, 0);
    // Or the compiler takes this sum apart, and adds its terms again for each pair. Holding it
    // costs a register, which other functions cannot spare.
    if constexpr (Hook::kLightScore)
      asm("" : "+r"(first.key));
    // The captured tensors' gradients count from the first pair too.
    constexpr bool kCountsFromFirst =
        Hook::kLightScore || (Config::kOwnsKeys && Hook::kGradients > 0);
    FOR_EACH_SCORE (half, slot) {
      bool inside;
      float &score = scores.at(half, slot);
      const Pair at = kCountsFromFirst ? pair_from(first, half, slot) : pair(half, slot);
      score = Hook::change(captured_, at, score, inside);
      if (kReports && !inside)
        outside[half] |= SlotBits(1) << slot;
    }
    return outside[0] | outside[1];
  }

  // One NaN is enough to make the whole row NaN.
  DEVICE void report(ScoreTile &scores, const SlotBits (&outside)[2]) const {
    FOR_UNROLLED (half, 2)
      if (const u32 bad =
              outside[half] & visible_[half] & band_slots(work_, own(half), step_.first)) {
        report_slot(captured_, Entry::kScoreIndex, own(half), step_.first, bad);
        scores.at(half, 0) = from_bits<float>(kNanBits);
      }
  }

  DEVICE bool is_staged() const { return Config::kStagedMask && mask_.is_staged; }
  // `ldmatrix` hands each thread the entries of its own slots. Hidden ones are overwritten next.
  DEVICE void add_staged(ScoreTile &scores) const {
    const float factor = mask_scale();
    ScoreFragments entries;
    entries.load(*staged_, group_ * kGroupRows, fresh_lane_index());
    FOR_EACH_SCORE (half, slot) {
      const float entry = Config::Element::widen(entries.at(half, slot / 2) >> slot % 2 * 16);
      scores.at(half, slot) = fast_fma(factor, entry, scores.at(half, slot));
    }
  }

  // Loads go in batches, which all start before the first is used, as far as registers are free.
  DEVICE void add_mask(ScoreTile &scores) const {
    with_float_entries(mask_, [&]<class Entry>(const Entry *entries) {
      if constexpr (!Config::kOwnsKeys && sizeof(Entry) <= 4)
        if (mask_.has_pairs && !(step_.flags & kBandEdge))
          return add_pairs(scores, entries);
      const float factor = mask_scale();
      constexpr int kBatch =
          lesser<int>(kMaskRegisters / ceil_div(sizeof(Entry), 4), ScoreTile::kSlots);
      FOR_UNROLLED (half, 2) {
        Entry batch[kBatch];
        for_each_entry(mask_, entries, half, [&](int slot, const Entry *entry) {
          batch[slot % kBatch] = is_visible(half, slot) ? *entry : Entry{};
          if (slot % kBatch == kBatch - 1 || slot == ScoreTile::kSlots - 1)
            FOR_UNROLLED (i, slot % kBatch + 1) {
              float &score = scores.at(half, slot - slot % kBatch + i);
              score = fast_fma(factor, batch[i].value(), score);
            }
          // Keeps the assembler from starting more loads than that.
          if (sizeof(Entry) == 8 && slot % 2)
            __syncwarp();
        });
      }
    });
  }

  // For a tile that lies wholly in the mask. Hidden entries are added too, and overwritten next.
  template <class Entry> DEVICE void add_pairs(ScoreTile &scores, const Entry *entries) const {
    struct alignas(2 * sizeof(Entry)) Two {
      Entry of[2];
    };
    constexpr int kPairs = ScoreTile::kSlots, kBatch = kMaskRegisters * 4 / sizeof(Two);
    const float factor = mask_scale();
    const Entry *first_row =
        entries + mask_.index(work_.batch, step_.head, own(0), 0) + streamed(0);
    FOR_UNROLLED (round, ceil_div(kPairs, kBatch)) {
      Two batch[kBatch];
      const int first = round * kBatch, count = lesser(kBatch, kPairs - first);
      FOR_UNROLLED (i, count) {
        const Entry *row = first_row + i % 2 * 8 * mask_.row_stride;
        batch[i] = reinterpret_cast<const Two *>(row)[(first + i) / 2 * 4];
      }
      FOR_UNROLLED (i, 2 * count) {
        float &score = scores.at(i / 2 % 2, (first + i / 2) / 2 * 2 + i % 2);
        score = fast_fma(factor, batch[i / 2].of[i % 2].value(), score);
      }
    }
  }

  const Scoring &scoring_;
  const Mask &mask_;
  const Captured &captured_;
  const Work &work_;
  const Step step_;
  const int group_;
  const MaskTile *staged_;
  SlotBits visible_[2];
  Hashes hashes_;
};

} // namespace attnkit
