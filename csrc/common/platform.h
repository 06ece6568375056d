// The few things that NVRTC and clang for AMD spell differently. No system header is used.
#pragma once

#ifdef __CUDACC__
#define DEVICE __device__ __forceinline__
#else
#define DEVICE __attribute__((device, always_inline)) inline
#endif

namespace attnkit {

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

template <class T> DEVICE constexpr T lesser(T a, T b) { return a < b ? a : b; }
template <class T> DEVICE constexpr T greater(T a, T b) { return a < b ? b : a; }
template <class T> DEVICE constexpr T clamp(T x, T low, T high) {
  return lesser(greater(x, low), high);
}
DEVICE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

template <class To, class From> DEVICE To from_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  union {
    From from;
    To to;
  } both{from};
  return both.to;
}

#ifdef __CUDACC__

DEVICE float infinity() { return __int_as_float(0x7f800000); }
DEVICE float fast_max(float a, float b) { return fmaxf(a, b); }
DEVICE float fast_abs(float x) { return fabsf(x); }
DEVICE float fast_fma(float a, float b, float c) { return fmaf(a, b, c); }
// A product that the compiler must not fuse with an addition.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

#define ATTNKIT_APPROXIMATE(name, instruction)                                                     \
  DEVICE float name(float x) {                                                                     \
    float y;                                                                                       \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x));                                                \
    return y;                                                                                      \
  }
ATTNKIT_APPROXIMATE(fast_exp2, "ex2.approx.ftz.f32")
ATTNKIT_APPROXIMATE(fast_log2, "lg2.approx.ftz.f32")
ATTNKIT_APPROXIMATE(fast_reciprocal, "rcp.approx.ftz.f32")
ATTNKIT_APPROXIMATE(fast_sqrt, "sqrt.approx.ftz.f32")
ATTNKIT_APPROXIMATE(fast_tanh, "tanh.approx.f32")
#undef ATTNKIT_APPROXIMATE

#else

DEVICE float infinity() { return __builtin_inff(); }
DEVICE float fast_max(float a, float b) { return __builtin_fmaxf(a, b); }
DEVICE float fast_abs(float x) { return __builtin_fabsf(x); }
DEVICE float fast_fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
DEVICE float rounded_product(float a, float b) {
#pragma clang fp contract(off)
  return a * b;
}
DEVICE float fast_exp2(float x) { return __builtin_amdgcn_exp2f(x); }
DEVICE float fast_log2(float x) { return __builtin_amdgcn_logf(x); }
DEVICE float fast_reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }
DEVICE float fast_sqrt(float x) { return __builtin_amdgcn_sqrtf(x); }
// This form saturates to 1 or -1 where the exponential overflows or vanishes. Near 0 it cancels,
// and x itself is closer.
DEVICE float fast_tanh(float x) {
  const float far = 1.0f - 2.0f * fast_reciprocal(fast_exp2(2.0f * kLog2E * x) + 1.0f);
  return fast_abs(x) < 0x1p-7f ? x : far;
}

#endif

} // namespace attnkit
