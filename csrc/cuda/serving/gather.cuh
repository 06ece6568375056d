// Copies scattered rows into a tile. A warpgroup does it, each warp a quarter of the rows, with
// 16-byte copies: unlike TMA these take any page size, and write zeros for a row that is absent.
#pragma once
#include "cuda/formats.cuh"
#include "cuda/serving/word_copies.cuh"
#include "cuda/tiles.cuh"

namespace attnkit {

struct Int8 {};
template <> constexpr int kBytesOf<Int8> = 1;

// Four 8-bit numbers, exactly.
template <class From> DEVICE float4 four_floats(u32 bytes) {
  if constexpr (kSame<From, Int8>) {
    // A byte in the last place of 2^23 adds itself. Converting an integer is a slow instruction.
    const auto at = [&](int i) {
      return __uint_as_float(__byte_perm(bytes ^ 0x80808080, 0x4b000000, 0x7440 + i)) - 0x800080;
    };
    return {at(0), at(1), at(2), at(3)};
  } else {
    const uint2 pairs = widen_four<From, Float16>(bytes);
    return {Float16::widen(pairs.x), Float16::widen(pairs.x >> 16), Float16::widen(pairs.y),
            Float16::widen(pairs.y >> 16)};
  }
}

// Rows of kDim elements that are stored as `From`. The tile holds them as `To`, padded with zeros.
template <class From, class To, int kDim, class Tile> class Gather {
public:
  static constexpr int kWarpRows = Tile::kRows / 4;
  // Eight lanes take 128 stored bytes of a row, so a pass takes four rows.
  static constexpr int kPasses = kWarpRows / 4;
  static constexpr bool kWidens = kBytesOf<From> < kBytesOf<To>;
  static constexpr int kPaddedBytes = Tile::kColumns * (kWidens ? 1 : 2);
  static_assert(kWarpRows <= 32);

  // A thread's units of 16 stored bytes in one pass.
  static constexpr int kUnits = ceil_div(kPaddedBytes, 128);
  struct Units {
    uint4 of[kUnits];
  };

  // Where the warp's rows are stored. Each lane gives its `own_row`.
  class Rows {
  public:
    DEVICE Rows(const u8 *own, bool present)
        : own_(own), present_(__ballot_sync(kAllLanes, present) >> lane_index() / 8) {}

    template <class Visit> DEVICE void for_each_source(Tile &tile, int pass, Visit visit) const {
      const u64 row = __shfl_sync(kAllLanes, u64(own_), pass * 4 + lane_index() / 8);
      const u8 *source = reinterpret_cast<const u8 *>(row) + lane_byte();
      for_each_unit(tile, pass, [&](u32 address, int byte) {
        const bool wanted = (present_ >> pass * 4 & 1) && within(byte, kDim * kBytesOf<From>);
        visit(address, byte, source + byte, wanted);
      });
    }
    // Into registers, and not into the tile.
    DEVICE Units fetch(Tile &tile, int pass) const {
      Units units{};
      for_each_source(tile, pass, [&](u32, int byte, const u8 *source, bool wanted) {
        if (wanted)
          units.of[byte / 128] = __ldg(reinterpret_cast<const uint4 *>(source));
      });
      return units;
    }

  private:
    const u8 *own_;
    u32 present_;
  };

  // The row whose address this lane gives to `start`. Lanes from kWarpRows on have none.
  DEVICE static int own_row() { return threadIdx.x / 32 * kWarpRows + lane_index(); }

  DEVICE static void start(Tile &tile, const u8 *own, bool present) {
    const Rows rows(own, present);
    FOR_UNROLLED (pass, kPasses)
      rows.for_each_source(tile, pass, [](u32 address, int, const u8 *source, bool wanted) {
        if constexpr (Config::kAligned)
          start_copy(address, source, wanted);
        else
          start_copy_by_words(address, source, wanted);
      });
  }

  // Once its copies are done, each thread widens its own bytes where they landed.
  DEVICE static void widen(Tile &tile) {
    if constexpr (kWidens)
#pragma unroll 2
      for (int pass = 0; pass < kPasses; ++pass)
        for_each_unit(tile, pass,
                      [&](u32 address, int) { store_widened(address, load_shared(address)); });
  }

  // The same for bytes that were fetched.
  DEVICE static void widen(Tile &tile, int pass, const Units &units) {
    for_each_unit(tile, pass,
                  [&](u32 address, int byte) { store_widened(address, units.of[byte / 128]); });
  }

  // The same, times the scales that the lanes hold for their `own_row`.
  template <class Scales> DEVICE static void widen(Tile &tile, const Scales &own) {
#pragma unroll 1
    for (int pass = 0; pass < kPasses; ++pass) {
      const Scales scales = own.of_lane(pass * 4 + lane_index() / 8);
      // All loads come first: none may pass a store that could be to its address.
      uint4 units[kUnits] = {};
      for_each_unit(tile, pass,
                    [&](u32 address, int byte) { units[byte / 128] = load_shared(address); });
      for_each_unit(tile, pass, [&](u32 address, int byte) {
        const uint4 x = units[byte / 128];
        const float scale = scales.at(byte, lane_byte());
        const bool odd = lands_odd();
        store_shared(address, scaled(odd ? x.z : x.x, odd ? x.w : x.y, scale));
        store_shared(address ^ 16, scaled(odd ? x.x : x.z, odd ? x.y : x.w, scale));
      });
    }
  }

private:
  DEVICE static int lane_byte() { return lane_index() % 8 * 16; }
  DEVICE static bool within(int byte, int bytes) {
    return byte + 128 <= bytes || byte + lane_byte() < bytes;
  }
  // Bytes that will take two units land in the first or the second, so that no banks collide.
  DEVICE static bool lands_odd() { return lane_index() & 4; }

  template <class Visit> DEVICE static void for_each_unit(Tile &tile, int pass, Visit visit) {
    const int row = threadIdx.x / 32 * kWarpRows + pass % 2 * 4 + lane_index() / 8;
    const int column = kWidens ? lane_byte() + 8 * lands_odd() : lane_byte() / 2;
    const u32 address = tile.address(row, column) + pass / 2 * 8 * 128;
    FOR_UNROLLED (i, kUnits)
      if (within(i * 128, kPaddedBytes))
        visit(address + i * (kWidens ? 2 : 1) * Tile::kChunkBytes, i * 128);
  }

  DEVICE static void store_widened(u32 address, uint4 x) {
    const bool odd = lands_odd();
    store_shared(address, widened(odd ? x.z : x.x, odd ? x.w : x.y));
    store_shared(address ^ 16, widened(odd ? x.x : x.z, odd ? x.y : x.w));
  }
  DEVICE static uint4 widened(u32 low, u32 high) {
    const uint2 first = widen_four<From, To>(low), second = widen_four<From, To>(high);
    return {first.x, first.y, second.x, second.y};
  }
  DEVICE static uint4 scaled(u32 low, u32 high, float by) {
    const float4 a = four_floats<From>(low), b = four_floats<From>(high);
    return {To::pack(a.x * by, a.y * by), To::pack(a.z * by, a.w * by),
            To::pack(b.x * by, b.y * by), To::pack(b.z * by, b.w * by)};
  }
};

} // namespace attnkit
