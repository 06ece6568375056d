// What the kernel over a paged cache is specialised for. backends/hip/serving/tiling.py sets the
// macros.
#pragma once
#include "hip/functions.h"
#include "hip/serving/fp8.h"
#include "hip/tile.h"

namespace attnkit {

using Input = INPUT;   // of the queries, and of the tiles in LDS
using Stored = STORED; // in the pages: the same, or 8 bits to be widened on the way to LDS
using Output = OUTPUT;

// The two pools hold keys and values, or with kLatent the latent and the rope part of the keys.
// Then the latent part is the values too.
constexpr bool kLatent = LATENT;
constexpr int kFirstDim = FIRST_DIM, kSecondDim = SECOND_DIM;
constexpr int kValueDim = kLatent ? kFirstDim : kSecondDim;
constexpr u32 kPageSize = PAGE_SIZE, kGroup = GROUP;
// Whether the table has an entry for each key, `page * kPageSize + slot`, as in sparse attention.
constexpr bool kListsSlots = LISTS_SLOTS;

// Whether scales lie beside the keys: a float for each key and value, or those of a packed cache.
// That has kCodedDim channels in FP8, with a scale of kScaleBytes for each kScaleGroup of them. Its
// second pool is the bfloat16 channels, if there are any: the rope part, or the latent part's last.
constexpr bool kStoredScales = STORED_SCALES, kPacked = kStoredScales && kLatent;
constexpr int kCodedDim = CODED_DIM, kScaleGroup = SCALE_GROUP, kScaleBytes = SCALE_BYTES;
constexpr bool kAligned = ALIGNED; // whether the pools' rows are aligned to 16 bytes, and not 4

// A row is a query head of a token. A workgroup holds kRows of one KV head, and tiles of kKeys keys
// stream past them. With few rows, kSlices waves hold the same ones and share out the channels.
constexpr int kRows = ROWS, kKeys = KEYS, kWaves = WAVES, kSlices = SLICES;
constexpr int kThreads = kWaves * kWaveSize, kBlocks = kRows * kSlices / kWaves / kLines;
constexpr bool kPrefetch = PREFETCH;

constexpr bool kScaleFirst = SCALE_FIRST, kSoftcap = SOFTCAP, kAlibi = ALIBI,
               kAlibiSqrt = ALIBI_SQRT;
constexpr bool kQqBias = QQ_BIAS;

// Pools are copied in strips of this many channels, so tiles are padded to whole ones.
constexpr int kStrip = 64;
template <int kDim> constexpr int kWidth = (kDim + kStrip - 1) / kStrip * kStrip;
template <int kDim> using PoolTile = SharedTile<Input, kKeys, kWidth<kDim>>;

// The second pool's tile follows the first's, so that two of them read as one of both widths.
constexpr int kLdsBytes = PoolTile<kFirstDim>::kBytes + PoolTile<kSecondDim>::kBytes;
using KeyTile = PoolTile<kLatent ? kFirstDim + kSecondDim : kFirstDim>;
using ValueTile = PoolTile<kValueDim>;
constexpr int kSliceWidth = ValueTile::kChannels / kSlices;
static_assert(!kLatent || (sizeof(Input) == 2 && kFirstDim % kStrip == 0));

using Scores = Product<kBlocks, kKeys>;

DEVICE u32 first_channel() { return wave_index() % kSlices * kSliceWidth; }
DEVICE u32 row_index(int block) {
  return (thread_index() / kWaveSize / kSlices * kBlocks + block) * kLines + lane_line();
}

} // namespace attnkit
