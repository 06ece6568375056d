// What the code of a user's mask and score functions builds on. attnkit/functions/cpp.py generates:
//
//   Captured      a kernel's parameter: the tensors and numbers that the functions use
//   Hook          the functions themselves. It replaces those members of `NoHook` that it needs
//   RowExtremes, KeyExtremes   `include(c, pair)` each of a tile's rows, or keys; or `merge` parts
//   TileBounds(c, pair, rows, keys)   whether the tile `shows` any pair and `hides` any. If it may
//                                     do both, only its pairs can tell
#pragma once
#include "common/platform.h"

namespace attnkit {

// A query and a key, within their sequence. The row's position is the function's `i`.
struct Pair {
  int batch, head, row, position, key;
};

// Any pair may be given, past the lengths too: no function reads outside a tensor. `inside` comes
// back false if it would have, which only a kChecks flag makes possible.
template <class Captured> struct NoHook {
  static constexpr bool kMask = false, kScore = false, kChecksMask = false, kChecksScore = false;
  static constexpr bool kHasSlope = false, kDerivativeReadsScore = false, kLightScore = false;
  static constexpr int kGradients = 0;

  DEVICE static bool visible(const Captured &, const Pair &, bool &inside) { return inside = true; }
  DEVICE static float change(const Captured &, const Pair &, float score, bool &inside) {
    inside = true;
    return score;
  }
  // The derivative of `change` by the score that it was given. It may be NaN for a hidden pair.
  DEVICE static float slope(const Captured &, const Pair &, float) { return 1.0f; }
  // Calls `add(n, address, factor)` for each n below kGradients: the new score's gradient times
  // `factor` belongs at `address`.
  template <class Add> DEVICE static void gradients(const Captured &, const Pair &, float, Add) {}
};

// Neighbouring pairs often share an entry of a captured tensor, and then share an atomic addition.
struct GradientRun {
  float *address = nullptr;
  float sum = 0.0f;

  template <class AtomicAdd> DEVICE void add(float *to, float amount, AtomicAdd atomic_add) {
    const bool ends = to != address;
    if (ends & (sum != 0.0f))
      atomic_add(address, sum);
    sum = (ends ? 0.0f : sum) + amount;
    address = to;
  }
};

struct StoredFloat16 {
  u16 bits;
};
struct StoredBFloat16 {
  u16 bits;
};

#ifdef __CUDACC__

// Through the read-only cache, which also lets the compiler share equal loads.
template <class T> DEVICE T read_entry(const T *entry) { return __ldg(entry); }
DEVICE float read_entry(const StoredFloat16 *entry) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(read_entry(&entry->bits)));
  return value;
}
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }
#define ATTNKIT_MATHS(function) function

#else

template <class T> DEVICE T read_entry(const T *entry) { return *entry; }
DEVICE float read_entry(const StoredFloat16 *entry) { return from_bits<_Float16>(entry->bits); }
DEVICE double rounded_product(double a, double b) {
#pragma clang fp contract(off)
  return a * b;
}
#define ATTNKIT_MATHS(function) __builtin_##function

#endif

DEVICE float read_entry(const StoredBFloat16 *entry) {
  return from_bits<float>(u32(read_entry(&entry->bits)) << 16);
}

#define ATTNKIT_EXACT(name, function)                                                              \
  DEVICE float name(float x) { return ATTNKIT_MATHS(function##f)(x); }                             \
  DEVICE double name(double x) { return ATTNKIT_MATHS(function)(x); }
ATTNKIT_EXACT(exact_abs, fabs)
ATTNKIT_EXACT(exact_floor, floor)
ATTNKIT_EXACT(exact_round, rint)
ATTNKIT_EXACT(exact_sqrt, sqrt)
#undef ATTNKIT_EXACT
#undef ATTNKIT_MATHS

} // namespace attnkit
