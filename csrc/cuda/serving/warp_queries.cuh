// The queries of 16 lines, in one warp's registers.
#pragma once
#include "cuda/serving/stages.cuh"
#include "cuda/warp_matmul.cuh"

namespace attnkit {

// `ldmatrix` gives a lane four neighbouring channels of 8-bit keys, so the queries follow suit.
constexpr bool kFours = kBytesOf<Held> == 1;
// 8-bit keys widen to float16 in one instruction, so bfloat16 queries go there too.
constexpr bool kRescales = kFours && kSame<Config::Query, BFloat16>;

// Some channels of the 16 queries, as the left operand of the dot products.
template <int kDim, int kChannels> class WarpQueries {
public:
  // `row(half)` is the address of a line, or null. With kRescales its dot products need `factors`.
  template <class Row> DEVICE void load(Row row, int first_channel, float (&factors)[2]) {
    FOR_UNROLLED (half, 2) {
      const u8 *data = row(half);
      FOR_UNROLLED (pair, kChannels / 8) {
        const int channel = first_channel + pair_channel<kFours>(pair);
        at(half, pair) = data && channel < kDim ? read(data, channel) : 0;
      }
    }
    if constexpr (kRescales)
      FOR_UNROLLED (half, 2)
        factors[half] = to_float16(half);
  }

  // Adds the dot products with the tile's rows from `first_key` on.
  template <int kColumns, class Tile>
  DEVICE void dot(Accumulator<kColumns> &scores, const Tile &tile, int first_key,
                  int first_channel) const {
    const int row = first_key + lane_index() % 8 + lane_index() / 16 * 8;
    const int column = first_channel / (kFours ? 2 : 1) + lane_index() / 8 % 2 * 8;
    FOR_UNROLLED (i, kChannels / (kFours ? 32 : 16))
      FOR_UNROLLED (block, kColumns / 16) {
        u32 k[4];
        load_matrices(k, tile.address(row, column + i * 16) + block * 16 * 128);
        FOR_UNROLLED (eight, 2) {
          const int slot = block * 4 + eight * 2;
          if constexpr (kFours)
            FOR_UNROLLED (step, 2) {
              const uint2 wide = widen_four<Config::Page, Float16>(k[2 * eight + step]);
              warp_matmul<Element>(scores, slot, slot + 1, fragments_.pairs[2 * i + step], wide.x,
                                   wide.y);
            }
          else
            warp_matmul<Element>(scores, slot, slot + 1, fragments_.pairs[i], k[2 * eight],
                                 k[2 * eight + 1]);
        }
      }
  }

private:
  DEVICE u32 &at(int half, int pair) { return fragments_.pairs[pair / 2][pair % 2 * 2 + half]; }

  DEVICE static u32 read(const u8 *row, int channel) {
    if constexpr (kBytesOf<Config::Query> == 1)
      return widen_four<Config::Query, Float16>(*reinterpret_cast<const u16 *>(row + channel)).x;
    else
      return *reinterpret_cast<const u32 *>(row + 2 * channel);
  }

  // Divides a line by the power of two that puts its largest entry just below float16's limit.
  DEVICE float to_float16(int half) {
    float peak = 0.0f;
    FOR_UNROLLED (pair, kChannels / 8)
      peak = fmaxf(peak, fmaxf(fabsf(BFloat16::widen(at(half, pair))),
                               fabsf(BFloat16::widen(at(half, pair) >> 16))));
    const int exponent = clamp((__float_as_int(quad_max(peak)) >> 23) - 14, 1, 253);
    const float inverse = __int_as_float((254 - exponent) << 23);
    FOR_UNROLLED (pair, kChannels / 8)
      at(half, pair) = Float16::pack(BFloat16::widen(at(half, pair)) * inverse,
                                     BFloat16::widen(at(half, pair) >> 16) * inverse);
    return __int_as_float(exponent << 23);
  }

  Fragments<Element, kChannels> fragments_;
};

} // namespace attnkit
