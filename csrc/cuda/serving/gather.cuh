// Copies scattered rows into a tile. A warpgroup does it, each warp a quarter of the rows, with
// 16-byte copies: unlike TMA these take any page size, and write zeros for a row that is absent.
#pragma once
#include "cuda/serving/instructions.cuh"
#include "cuda/tiles.cuh"

namespace attnkit {

// Rows of kDim elements that are stored as `From`. The tile holds them as `To`, padded with zeros.
template <class From, class To, int kDim, class Tile> class Gather {
public:
  static constexpr int kWarpRows = Tile::kRows / 4;
  static constexpr bool kWidens = kBytesOf<From> < kBytesOf<To>;
  static_assert(kWarpRows <= 32);

  // The row whose address this lane gives to `start`. Lanes from kWarpRows on have none.
  DEVICE static int own_row() { return threadIdx.x / 32 * kWarpRows + lane_index(); }

  DEVICE static void start(Tile &tile, const u8 *own, bool present) {
    const u32 rows = __ballot_sync(kAllLanes, present) >> lane_index() / 8;
    FOR_UNROLLED (pass, kWarpRows / 4) {
      const u64 row = __shfl_sync(kAllLanes, u64(own), pass * 4 + lane_index() / 8);
      const u8 *source = reinterpret_cast<const u8 *>(row) + lane_byte();
      for_each_unit(tile, pass, [&](u32 address, int byte) {
        start_copy(address, source + byte,
                   (rows >> pass * 4 & 1) && within(byte, kDim * kBytesOf<From>));
      });
    }
  }

  // Once its copies are done, each thread widens its own bytes where they landed.
  DEVICE static void widen(Tile &tile) {
    if constexpr (kWidens)
#pragma unroll 2
      for (int pass = 0; pass < kWarpRows / 4; ++pass)
        for_each_unit(tile, pass, [&](u32 address, int) {
          const uint4 x = load_shared(address);
          const bool odd = lands_odd();
          store_shared(address, widened(odd ? x.z : x.x, odd ? x.w : x.y));
          store_shared(address ^ 16, widened(odd ? x.x : x.z, odd ? x.y : x.w));
        });
  }

private:
  static constexpr int kPaddedBytes = Tile::kColumns * (kWidens ? 1 : 2);

  DEVICE static int lane_byte() { return lane_index() % 8 * 16; }
  DEVICE static bool within(int byte, int bytes) {
    return byte + 128 <= bytes || byte + lane_byte() < bytes;
  }
  // Bytes that will take two units land in the first or the second, so that no banks collide.
  DEVICE static bool lands_odd() { return lane_index() & 4; }

  // Eight lanes take 128 stored bytes of a row, so a pass takes four rows.
  template <class Visit> DEVICE static void for_each_unit(Tile &tile, int pass, Visit visit) {
    const int row = threadIdx.x / 32 * kWarpRows + pass % 2 * 4 + lane_index() / 8;
    const int column = kWidens ? lane_byte() + 8 * lands_odd() : lane_byte() / 2;
    const u32 address = tile.address(row, column) + pass / 2 * 8 * 128;
    FOR_UNROLLED (i, ceil_div(kPaddedBytes, 128))
      if (within(i * 128, kPaddedBytes))
        visit(address + i * (kWidens ? 2 : 1) * Tile::kChunkBytes, i * 128);
  }

  DEVICE static uint4 widened(u32 low, u32 high) {
    const uint2 first = widen_four<From, To>(low), second = widen_four<From, To>(high);
    return {first.x, first.y, second.x, second.y};
  }
};

// Announces a stage once this thread's copies are done and, if need be, widened.
template <bool kWidens, class Widen> DEVICE void publish(Barrier &full, Widen widen) {
  if constexpr (kWidens) {
    wait_for_copies();
    widen();
    fence_async_proxy();
    full.arrive();
  } else {
    arrive_after_copies(full);
  }
}

} // namespace attnkit
