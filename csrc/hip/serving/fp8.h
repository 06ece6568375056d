// Widens int8 pages, and FP8 ones of any encoding, exactly and with their NaNs.
#pragma once
#include "hip/mfma.h"

namespace attnkit {

template <int kExponentBits, bool kUnsignedZero> struct Fp8 {
  u8 bits;

  // Two of the four values in `bytes`, as a pair of T.
  template <class T, bool kUpper> DEVICE static u32 widen(u32 bytes) {
#if defined(__gfx950__)
    if constexpr (!kUnsignedZero && kSame<T, f16>)
      return bits_as<u32>(kLong ? __builtin_amdgcn_cvt_scalef32_pk_f16_fp8(bytes, 1, kUpper)
                                : __builtin_amdgcn_cvt_scalef32_pk_f16_bf8(bytes, 1, kUpper));
    else if constexpr (!kUnsignedZero)
      return bits_as<u32>(kLong ? __builtin_amdgcn_cvt_scalef32_pk_bf16_fp8(bytes, 1, kUpper)
                                : __builtin_amdgcn_cvt_scalef32_pk_bf16_bf8(bytes, 1, kUpper));
#elif defined(__gfx942__)
    if constexpr (kUnsignedZero)
      return truncate<T>(kLong ? __builtin_amdgcn_cvt_pk_f32_fp8(bytes, kUpper)
                               : __builtin_amdgcn_cvt_pk_f32_bf8(bytes, kUpper));
#endif
    const Halves pair = in_software(pick_bytes(bytes, 0, kUpper ? 0x030c020c : 0x010c000c));
    return kSame<T, f16> ? bits_as<u32>(pair) : truncate<T>(__builtin_convertvector(pair, Floats));
  }

  DEVICE static Quad floats(u32 bytes) {
    return attnkit::widen<f16>(Vector<u32, 2>{widen<f16, false>(bytes), widen<f16, true>(bytes)});
  }

private:
  static constexpr bool kLong = kExponentBits == 4; // of the mantissa
  using Floats = Vector<float, 2>;
  using Halves = Vector<f16, 2>;
  using Signed = Vector<short, 2>;
  using Unsigned = Vector<u16, 2>;

  // Truncation is exact here, since float16 and bfloat16 can each hold every FP8 value.
  template <class T> DEVICE static u32 truncate(Floats x) {
    if constexpr (kSame<T, f16>)
      return bits_as<u32>(__builtin_amdgcn_cvt_pkrtz(x[0], x[1]));
    const auto words = bits_as<Vector<u32, 2>>(x);
    return pick_bytes(words[0], words[1], kHighHalves);
  }

  // Each half of `pair` has a value in its upper byte.
  DEVICE static Halves in_software(u32 pair) {
    constexpr u32 kSigns = 0x80008000, kSizes = 0x7f007f00;
    if constexpr (!kLong && !kUnsignedZero)
      return bits_as<Halves>(pair);
    u32 number;
    if constexpr (kLong) {
      const u32 moved = bits_as<u32>(bits_as<Signed>(pair) >> 1) & ~(kSigns / 2);
      number = bits_as<u32>(bits_as<Halves>(moved) * f16(kUnsignedZero ? 128 : 256));
    } else {
      // e5m2fnuz has an exponent bias one larger than float16's, so the value is half of the
      // float16 with the same bits. It is halved on the bits, because the top exponent holds
      // ordinary numbers in this format.
      const Signed size = bits_as<Signed>(pair & kSizes);
      number = bits_as<u32>(__builtin_elementwise_max(size - 0x400, size >> 1)) | (pair & kSigns);
    }
    // `from_nan` is 0 exactly in a half that is NaN. The saturating subtraction turns that into a
    // mask of ones, without a comparison for each half.
    const Unsigned from_nan = bits_as<Unsigned>(kUnsignedZero ? pair ^ kSigns : ~pair & kSizes);
    const Unsigned nan = -__builtin_elementwise_sub_sat(Unsigned(1), from_nan);
    return bits_as<Halves>(number | bits_as<u32>(nan));
  }
};

struct int8 {
  u8 bits;

  DEVICE static Quad floats(u32 bytes) {
    return __builtin_convertvector(bits_as<Vector<signed char, 4>>(bytes), Quad);
  }
};

using float8_e4m3fn = Fp8<4, false>;
using float8_e4m3fnuz = Fp8<4, true>;
using float8_e5m2 = Fp8<5, false>;
using float8_e5m2fnuz = Fp8<5, true>;

} // namespace attnkit
