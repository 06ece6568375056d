// The chip's small float formats, and arithmetic where it differs from C's.
#pragma once
#include "emulator/machine.h"

namespace emulator {

constexpr float kInfinity = __builtin_inff(), kNan = __builtin_nanf("");
constexpr float power_of_two(int exponent) { return bits_as<float>(u32(exponent + 127) << 23); }

enum class Specials {
  kIeee,        // the top exponent holds the infinities and NaNs
  kOneNan,      // only all ones is NaN
  kUnsignedZero // the pattern of -0 is NaN
};

template <int kExponent, int kMantissa, int kBias, Specials kSpecials> struct Format {
  static constexpr int kBits = 1 + kExponent + kMantissa;
  static constexpr u32 kSign = 1u << (kBits - 1);
  static constexpr u32 kTopExponent = kSign - (1u << kMantissa);
  static constexpr u32 kNanBits = kSpecials == Specials::kUnsignedZero ? kSign : kSign - 1;
  static constexpr u32 kOverflow = kSpecials == Specials::kIeee ? kTopExponent : kNanBits;
  static constexpr float kSmallestNormal = power_of_two(1 - kBias);

  static float decode(u32 bits) {
    if constexpr (kExponent == 8) {
      return bits_as<float>(bits << 16);
    } else {
      const u32 size = bits & (kSign - 1);
      const float normal = bits_as<float>((size << (23 - kMantissa)) + ((127u - kBias) << 23));
      float x = size >> kMantissa ? normal : i32(size) * power_of_two(1 - kBias - kMantissa);
      if constexpr (kSpecials == Specials::kIeee)
        x = size < kTopExponent ? x : size == kTopExponent ? kInfinity : kNan;
      else
        x = (kSpecials == Specials::kOneNan ? size : bits & (2 * kSign - 1)) == kNanBits ? kNan : x;
      return bits & kSign ? -x : x;
    }
  }

  // To nearest even. What is too large becomes an infinity, or NaN where there is none.
  [[gnu::noinline]] static u32 encode(double x) {
    if (x != x)
      return kNanBits;
    const u32 sign = __builtin_signbit(x) ? kSign : 0;
    const int exponent = greater(int(bits_as<u64>(x) >> 52 & 0x7ff) - 1023, 1 - kBias);
    if (exponent + kBias >= 1 << kExponent)
      return sign | kOverflow;
    const double scale = bits_as<double>(u64(1023 + kMantissa - exponent) << 52);
    const u32 steps = u32(__builtin_rint(__builtin_fabs(x) * scale));
    const u32 size = ((exponent + kBias - 1) << kMantissa) + steps;
    return size == 0 && kSpecials == Specials::kUnsignedZero ? 0 : sign | lesser(size, kOverflow);
  }
};

using F16 = Format<5, 10, 15, Specials::kIeee>;
using Bf16 = Format<8, 7, 127, Specials::kIeee>;
using E4m3 = Format<4, 3, 7, Specials::kOneNan>;
using E5m2 = Format<5, 2, 15, Specials::kIeee>;
using E4m3Fnuz = Format<4, 3, 8, Specials::kUnsignedZero>;
using E5m2Fnuz = Format<5, 2, 16, Specials::kUnsignedZero>;

// A float16 operand or result. It is rounded once, when it is stored.
struct Half {
  double value;

  Half() = default;
  Half(double x) : value(x) {}
  operator double() const { return value; }
};

inline u32 half_toward_zero(float x) {
  const u32 nearest = F16::encode(x);
  return nearest - (__builtin_fabsf(F16::decode(nearest)) > __builtin_fabsf(x));
}

template <class T> T flush(T x, float smallest_normal = power_of_two(-126)) {
  return x < smallest_normal && x > -smallest_normal ? x * 0 : x;
}

// A NaN loses to a number, and -0 is below 0.
template <class T> T max_number(T a, T b) {
  return a != a || a < b || (a == b && __builtin_signbit(double(a))) ? b : a;
}
template <class T> T min_number(T a, T b) { return -max_number<T>(-a, -b); }

template <class T> T median(T a, T b, T c) {
  return greater(lesser(a, b), lesser(greater(a, b), c));
}

// Toward zero and saturating, with 0 for NaN.
template <class Integer> Integer to_integer(double x) {
  constexpr bool kSigned = Integer(-1) < 0;
  constexpr double kEnd = double(1ull << (8 * sizeof(Integer) - kSigned));
  return x != x ? 0 : Integer(clamp(x, kSigned ? -kEnd : 0.0, kEnd - 1));
}

template <class T> T bit_field(T x, u32 start, u32 width) {
  constexpr u32 kWidth = 8 * sizeof(T);
  if (width == 0)
    return 0;
  if (start + width >= kWidth)
    return x >> start;
  return T(u64(x) << (kWidth - start - width)) >> (kWidth - width);
}

} // namespace emulator
