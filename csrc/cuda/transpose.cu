// Lays FP8 values out for the 8-bit tensor cores, which sum only along rows. A block turns one tile
// of keys into a 128-byte row for each channel, and a thread takes 16 keys of 8 channels.
#include "cuda/tiles.cuh"
#include "cuda/work.cuh"

namespace attnkit {

// `from` counts in pairs of channels and `to` in pairs of keys. The grid covers `shape.heads` heads
// of `tiles` tiles each.
extern "C" __global__ __launch_bounds__(Config::kValueDim) void attnkit_transpose(Shape shape,
                                                                                  Rows from,
                                                                                  Rows to,
                                                                                  u32 tiles) {
  const u32 head = blockIdx.x / tiles, tile = blockIdx.x % tiles;
  const int first = threadIdx.x % 8 * 16, channel = threadIdx.x / 8 * 8;
  Work work;
  if (!locate(shape, head / shape.heads, head % shape.heads, tile, Config::kKeys, work) ||
      first >= Config::kKeys)
    return;
  u64 rows[16];
  FOR_UNROLLED (i, 16) {
    const int key = work.first + first + i;
    const u16 *row = from.at(work.tensor_batch(), work.head, work.k_start + key);
    const bool present = key < work.band.kv_len && channel / 2 < from.width;
    rows[i] = present ? *reinterpret_cast<const u64 *>(row + channel / 2) : 0;
  }
  FOR_UNROLLED (c, 8) {
    // Word t has the keys whose scores lane t of a quad holds, so that no weight changes lanes.
    u32 words[4] = {};
    FOR_UNROLLED (t, 4)
      FOR_UNROLLED (slot, 4)
        words[t] |= u32(u8(rows[2 * t + slot_column(slot)] >> 8 * c)) << 8 * slot;
    u16 *row = to.at(work.tensor_batch(), work.head, tile * Config::kValueDim + channel + c);
    *reinterpret_cast<uint4 *>(row + first / 2) = {words[0], words[1], words[2], words[3]};
  }
}

} // namespace attnkit
