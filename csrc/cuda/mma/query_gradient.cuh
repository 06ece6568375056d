// dQ in the fused backward pass. A block owns keys, so every step yields a partial dQ = dS K that
// is added to float32 sums in global memory. dS passes through shared memory, because each warp
// computes a piece of dQ from all warps' keys.
#pragma once
#include "cuda/mma/matmuls.cuh"
#include "cuda/query_sums.cuh"

namespace attnkit {

// The stages of dS lie side by side, so two of 32 queries share a chunk.
using ScoreGradientTile = SharedTile<kOwn, kStages * kStreamed>;

// Writes one of the warp's tiles.
DEVICE void publish(ScoreGradientTile &to, u32 stage, int tile,
                    Fragments<Element, kStreamed> &from) {
  const u32 lane = threadIdx.x % 32;
  const u32 start = to.address(first_warp_row() + lane / 4, stage * kStreamed) + lane % 4 * 4;
  FOR_UNROLLED (pair, kStreamed / 8)
    FOR_UNROLLED (half, 2) {
      const int down = tile * kGroupRows + half * 8;
      store_shared((start ^ pair % 8 * 16) + pair / 8 * to.kChunkBytes + down * 128,
                   from.at(half, pair));
    }
}
// Reads what the other warp of a pair has published.
DEVICE void receive(const ScoreGradientTile &from, u32 stage, int tile,
                    Fragments<Element, kStreamed> &to) {
  const auto read =
      operand<Side::kLeft, false, kGroupRows>(from, first_warp_row(), stage * kStreamed);
  FOR_UNROLLED (step, kStreamed / 16)
    read(to.pairs[step], tile, step);
  __syncwarp();
}

// `row` is the step's first in the RowScratch.
template <class KeyTile>
DEVICE void add_query_gradient(u32 warp, const ScoreGradientTile &d_scores, u32 stage,
                               const KeyTile &keys, float4 *sums, u64 row) {
  // A piece of 32 x 32 reads the least for its size. Smaller ones keep more warps busy.
  constexpr int kWarps = kThreads / 32, kShare = kStreamed * KeyTile::kColumns / kWarps;
  constexpr int kRows = kStreamed >= 32 && kShare > 512 ? 32 : 16,
                kColumns = kShare > 256 ? 32 : 16;
  constexpr u32 kDown = kStreamed / kRows, kPieces = kDown * (KeyTile::kColumns / kColumns);
#pragma unroll 1
  for (u32 round = 0; round < ceil_div(kPieces, kWarps); ++round) {
    const u32 piece = round * kWarps + warp;
    if (kPieces % kWarps && piece >= kPieces)
      return;
    const u32 query = piece % kDown * kRows, column = piece / kDown * kColumns;
    Accumulator<kColumns> partial[kRows / 16] = {};
    multiply<kOwn, kRows / 16>([&](int i) -> auto & { return partial[i]; },
                               operand<Side::kLeft, true>(d_scores, 0, stage * kStreamed + query),
                               operand<Side::kRight, true>(keys, 0, column));
    const u64 first = row + query;
    const i64 block = first / kGroupRows * KeyTile::kChunks + column / kChunk;
    float4 *const start =
        warp_sums(sums, block, first % kGroupRows / 16) + column % kChunk / 8 * 32;
    FOR_UNROLLED (i, kRows / 16)
      FOR_UNROLLED (entry, kColumns / 2)
        atomicAdd(sum_entry(start + i * kWarpSumVectors, entry / 4, entry % 4),
                  partial[i].values[entry]);
  }
}

} // namespace attnkit
