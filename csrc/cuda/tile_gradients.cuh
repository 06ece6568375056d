// From a tile of dot products and of dP to the weights P and the scores' gradient dS.
#pragma once
#include "cuda/tile_scores.cuh"

namespace attnkit {

// Each query row's LSE and delta: a slot's where the block owns keys, a half's where it owns rows.
struct RowTerms {
  const RowPair *streamed;
  RowPair own;

  DEVICE float lse(int half, int slot) const {
    return Config::kOwnsKeys ? pair(slot).lse[slot % 2] : own.lse[half];
  }
  DEVICE float delta(int half, int slot) const {
    return Config::kOwnsKeys ? pair(slot).delta[slot % 2] : own.delta[half];
  }
  DEVICE const RowPair &pair(int slot) const { return streamed[slot / 2 * 4 + threadIdx.x % 4]; }

  // All of a granule's rows are marked or none, and streamed tiles lie within a granule.
  DEVICE bool is_marked(int half) const {
    return RowPair::is_marked(Config::kOwnsKeys ? streamed[0].lse[0] : own.lse[half]);
  }
  DEVICE bool has_large_lse() const {
    return Config::kOwnsKeys ? is_marked(0) : __any_sync(kAllLanes, is_marked(0) | is_marked(1));
  }
};

// For marked rows, subtracts the LSE from the score as the forward pass rounded that. Another
// backend's forward pass may have rounded differently, so the difference is held to 0 at most.
DEVICE void subtract_large_lse(const TileScores &tile, const RowTerms &rows, const float *lse,
                               ScoreTile &scores) {
  const int last_row = tile.last_row();
  // Streamed rows are read 32 at a time, one to a lane, which takes the fewest registers.
  float held[2];
  if constexpr (!Config::kOwnsKeys)
    FOR_UNROLLED (half, 2)
      held[half] = lse[lesser(tile.own(half), last_row)];
  FOR_EACH_SCORE (half, slot) {
    const int column = slot_column(slot);
    if (Config::kOwnsKeys && half == 0 && column % 32 == 0)
      held[0] = lse[lesser<int>(tile.first_streamed() + column + fresh_lane_index(), last_row)];
    const float row_lse = Config::kOwnsKeys
                              ? __shfl_sync(kAllLanes, held[0], column % 32 + thread_column())
                              : held[half];
    const float difference = rounded_product(scores.at(half, slot), tile.to_score()) - row_lse;
    // An empty row would have inf - inf, and a NaN must stay.
    const float bounded = row_lse == -infinity() ? row_lse : difference > 0.0f ? 0.0f : difference;
    if (Config::kOwnsKeys || rows.is_marked(half))
      scores.at(half, slot) = bounded * tile.from_score();
  }
}

// Whether a block's own queries have a row that is marked. A whole warp calls this.
DEVICE bool has_marked_rows(const Work &work, const Shape &shape, const RowScratch &scratch) {
  const i64 start = work.scratch_row(shape, scratch, work.head);
  const int end = lesser(work.first + Config::kOwnRows, work.band.q_len);
  bool marked = false;
  for (int row = work.first + 2 * lane_index(); row < end; row += 64)
    marked |= RowPair::is_marked(scratch.pairs[u64(start + row) / 2].lse[0]);
  return __any_sync(kAllLanes, marked);
}

// `sum` is the thread's share of the weights of `row`.
DEVICE void store_remainder(const Work &work, const Shape &shape, const RowScratch &scratch,
                            const Scoring &scoring, int row, float sum) {
  const float total = quad_sum(sum);
  if (row >= work.band.q_len || threadIdx.x % 4)
    return;
  const float lse = scratch.lse[work.lse_row(shape, work.head) + row];
  const float sink = scoring.sinks ? scoring.sinks[work.head] : -infinity();
  RowPair &pair = scratch.pairs[u64(work.scratch_row(shape, scratch, work.head) + row) / 2];
  if (is_large(lse) && lse != -infinity())
    pair.lse[row % 2] = RowPair::marked(lse_remainder(total, lse, sink), true);
}

// Turns capped scores into the weights before dropout. If the tile `has_large_lse`, `lse()` is
// the address of the sequence's first.
template <class Lse>
DEVICE void recompute_weights(TileScores &tile, const RowTerms &rows, bool has_large_lse, Lse lse,
                              ScoreTile &scores) {
  tile.bias_and_hide(scores, has_large_lse, [&] { subtract_large_lse(tile, rows, lse(), scores); });
  FOR_EACH_SCORE (half, slot)
    scores.at(half, slot) =
        fast_exp2(fast_fma(scores.at(half, slot), tile.to_log2(), -rows.lse(half, slot)));
}

// `gradient * factor`. A score function's derivatives may be NaN where the other is 0.
DEVICE float times_or_zero(float gradient, float factor) {
  return Hook::kHasSlope && gradient == 0.0f ? 0.0f : gradient * factor;
}

// Calls `visit(half, slot, kept)` once it has turned that entry of dP into dS / P.
template <class Visit>
DEVICE void centre_gradients(const TileScores &tile, const RowTerms &rows, float keep_factor,
                             ScoreTile &gradients, Visit visit) {
  tile.for_each_draw([&](int half, int slot, bool kept) {
    float &gradient = gradients.at(half, slot);
    gradient =
        (kept ? gradient : 0.0f) * (Config::kDropout ? keep_factor : 1.0f) - rows.delta(half, slot);
    visit(half, slot, kept);
  });
}

DEVICE void add_mask_gradient(const TileScores &tile, const Mask &d_mask, const RowScratch &scratch,
                              ScoreTile &d_scores) {
  const int copy = blockIdx.x % RowScratch::kMaskCopies * scratch.mask_copy_stride;
  const float factor = tile.mask_scale();
  FOR_UNROLLED (half, 2)
    tile.for_each_entry(d_mask, static_cast<float *>(d_mask.entries) + copy, half,
                        [&](int slot, float *entry) {
                          if (tile.is_visible(half, slot))
                            atomicAdd(entry, factor * d_scores.at(half, slot));
                        });
}

// In a pass that owns keys, adds to the gradients of the tensors that the score function reads.
// dS is not rounded first: an entry may sum most of each row, whose terms cancel.
DEVICE void add_captured_gradients(const TileScores &tile, const Captured &captured,
                                   ScoreTile &arguments, ScoreTile &d_scores) {
  Pair first = tile.pair(0, 0);
  // Or the compiler keeps the indices that the scores were made with, and spills them.
  asm volatile("" : "+r"(first.head), "+r"(first.row), "+r"(first.position), "+r"(first.key));
  // One for each gradient and each of the thread's two keys.
  GradientRun runs[2 * greater(Hook::kGradients, 1)];
  const auto add = [](float *address, float sum) { atomicAdd(address, sum); };
  FOR_EACH_SCORE (half, slot) {
    const float d_score = d_scores.at(half, slot);
    Hook::gradients(captured, pair_from(first, half, slot), arguments.at(half, slot),
                    [&](int index, float *address, float factor) {
                      runs[2 * index + half].add(address, d_score == 0.0f ? 0.0f : d_score * factor,
                                                 add);
                    });
  }
  for (GradientRun &run : runs) {
    const u64 address = u64(run.address);
    if (__all_sync(kAllLanes, address == __shfl_sync(kAllLanes, address, 0))) {
      FOR_UNROLLED (step, 5)
        run.sum += __shfl_xor_sync(kAllLanes, run.sum, 1 << step);
      run.sum = lane_index() ? 0.0f : run.sum;
    }
    run.add(nullptr, 0.0f, add);
  }
}

} // namespace attnkit
