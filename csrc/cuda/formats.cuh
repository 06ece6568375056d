// What kernels ask of an element format at compile time.
#pragma once
#include "cuda/instructions.cuh"

namespace attnkit {

template <class Format> constexpr int kBytesOf = 2;
template <bool kE5m2> constexpr int kBytesOf<Float8<kE5m2>> = 1;

template <class A, class B> constexpr bool kSame = false;
template <class A> constexpr bool kSame<A, A> = true;

// Two 8-bit floats, each in the high byte of a half of `bytes`, as a float16 pair. E5M2 is that
// already. E4M3 has one exponent bit fewer, so a bias that is 8 less, and NaN only at all ones.
template <class From> DEVICE u32 widen_in_software(u32 bytes) {
  if constexpr (kSame<From, Float8E5m2>)
    return bytes;
  constexpr u32 kTimes256 = 0x5c005c00;
  const u32 sizes = bytes >> 1 & 0x3f803f80, nans = (sizes + 0x00800080) & 0x40004000;
  return Float16::multiply((bytes & 0x80008000) | sizes | nans, kTimes256);
}

// Four 8-bit floats as two pairs of a 16-bit format.
template <class From, class To> DEVICE uint2 widen_four(u32 bytes) {
  uint2 pairs;
  if constexpr (Chip::kFp8)
    pairs = From::widen(bytes);
  else
    pairs = {widen_in_software<From>(__byte_perm(bytes, 0, 0x1404)),
             widen_in_software<From>(__byte_perm(bytes, 0, 0x3424))};
  const auto convert = [](u32 x) { return To::pack(Float16::widen(x), Float16::widen(x >> 16)); };
  return kSame<To, Float16> ? pairs : uint2{convert(pairs.x), convert(pairs.y)};
}

} // namespace attnkit
