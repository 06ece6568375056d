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
};

// Turns squashed scores into the weights before dropout.
DEVICE void recompute_weights(TileScores &tile, const RowTerms &rows, ScoreTile &scores) {
  tile.bias_and_hide(scores);
  FOR_EACH_SCORE (half, slot)
    scores.at(half, slot) = fast_exp2(scores.at(half, slot) * tile.unit() - rows.lse(half, slot));
}

DEVICE float tanh_slope(float squashed) { return 1.0f - squashed * squashed; }

// Turns dP into dS / P, and with kThroughSoftcap into that of the score before the softcap.
template <bool kThroughSoftcap>
DEVICE void centre_gradients(const TileScores &tile, const RowTerms &rows, float keep_factor,
                             ScoreTile &squashed, ScoreTile &gradients) {
  tile.drop(gradients);
  FOR_EACH_SCORE (half, slot) {
    float &gradient = gradients.at(half, slot);
    gradient = gradient * (Config::kDropout ? keep_factor : 1.0f) - rows.delta(half, slot);
    if constexpr (kThroughSoftcap)
      gradient *= tanh_slope(squashed.at(half, slot));
  }
}

DEVICE void add_mask_gradient(const TileScores &tile, const Mask &d_mask, ScoreTile &d_scores) {
  const float factor = tile.mask_scale();
  tile.for_each_entry(d_mask, static_cast<float *>(d_mask.entries),
                      [&](int half, int slot, float *entry) {
                        atomicAdd(entry, factor * d_scores.at(half, slot));
                      });
}

} // namespace attnkit
