// Element types, and the 16x16 matrix instructions (MFMAs) that all kernels are built from.
//
// An MFMA takes two operands of 16 lines each, and gives the dot product of every line of `a` with
// every line of `b`. A line is one query or key (or one channel, for P V), and its depth is the
// axis that is summed over. The 64 lanes form 4 groups of 16. Of an operand, a lane holds its
// group's quarter of line `lane_line`. Of the result, it holds the products of b's line `lane_line`
// with a's lines 4 * lane_group + 0..3.
#pragma once
#include "hip/wave.h"
#if HYGON
#include "hip/hygon.h"
#endif

namespace attnkit {

using f16 = _Float16;
using bf16 = __bf16;
// In the chip's own encoding: fnuz on gfx942, OCP on gfx950.
enum class e4m3 : u8 {};
enum class e5m2 : u8 {};

using Quad = Vector<float, 4>;
using Fragment = Vector<u32, 4>; // 16 bytes of one line

constexpr int kLines = 16;
template <class T> constexpr int kDepth = 4 * sizeof(Fragment) / sizeof(T);

DEVICE u32 lane_line() { return lane_index() % kLines; }
DEVICE u32 lane_group() { return lane_index() / kLines; }

// The line of `a` that this lane must load for the result to have the layout above. Hygon's
// instruction gives group g the lines g, g + 4, g + 8 and g + 12, so there the 16 lines are loaded
// in the order of a transposed 4 x 4 matrix.
DEVICE u32 operand_line() { return kHygon ? lane_line() % 4 * 4 + lane_line() / 4 : lane_line(); }

DEVICE Quad fast_exp2(Quad x) {
  return {fast_exp2(x[0]), fast_exp2(x[1]), fast_exp2(x[2]), fast_exp2(x[3])};
}

// The maximum and the sum over the four lanes that share a line.
DEVICE float line_max(float x) {
  x = fast_max(x, exchange(x, 16));
  return fast_max(x, exchange(x, 32));
}
DEVICE float line_sum(float x) {
  x += exchange(x, 16);
  return x + exchange(x, 32);
}

// Whether each line has a lane that votes yes.
DEVICE bool on_every_line(bool vote) {
  const u64 votes = ballot(vote);
  const u32 halves = u32(votes) | u32(votes >> 32);
  return u16(halves | halves >> 16) == 0xffff;
}

// Byte n of the result is the byte of (low, high) that byte n of `selector` names.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selector) {
  return __builtin_amdgcn_perm(high, low, selector);
}
constexpr u32 kLowHalves = 0x05040100, kHighHalves = 0x07060302;

template <class A, class B> DEVICE Quad half_mfma(Vector<u32, 2> a, Vector<u32, 2> b, Quad c) {
#if HYGON
  static_assert(sizeof(A) == 2);
  using Half = Vector<__type_pack_element<kSame<A, f16>, short, f16>, 4>;
  return mmac(bits_as<Half>(b), bits_as<Half>(a), c);
#else
  if constexpr (kSame<A, f16>) {
    using Half = Vector<f16, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16f16(bits_as<Half>(a), bits_as<Half>(b), c, 0, 0, 0);
  } else if constexpr (kSame<A, bf16>) {
    using Half = Vector<short, 4>;
    return __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bits_as<Half>(a), bits_as<Half>(b), c, 0, 0,
                                                     0);
  } else {
#ifdef __gfx90a__
    static_assert(sizeof(A) > 1, "gfx90a has no FP8 matrix instruction");
#else
    const i64 x = bits_as<i64>(a), y = bits_as<i64>(b);
    if constexpr (kSame<A, e4m3>)
      return __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(x, y, c, 0, 0, 0);
    else if constexpr (kSame<B, e4m3>)
      return __builtin_amdgcn_mfma_f32_16x16x32_bf8_fp8(x, y, c, 0, 0, 0);
    else
      return __builtin_amdgcn_mfma_f32_16x16x32_bf8_bf8(x, y, c, 0, 0, 0);
#endif
  }
#endif
}

template <class T> constexpr int kMfmasPerFragment = kCdna4 && sizeof(T) == 2 ? 1 : 2;

// c + a * b, over kDepth<A> elements.
template <class A, class B = A> DEVICE Quad mfma(Fragment a, Fragment b, Quad c) {
#ifdef __gfx950__
  using Whole = Vector<__type_pack_element<kSame<A, f16>, bf16, f16>, 8>;
  const Whole x = bits_as<Whole>(a), y = bits_as<Whole>(b);
  if constexpr (kSame<A, f16>)
    return __builtin_amdgcn_mfma_f32_16x16x32_f16(x, y, c, 0, 0, 0);
  else if constexpr (kSame<A, bf16>)
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(x, y, c, 0, 0, 0);
  else
#endif
    return half_mfma<A, B>(a.hi, b.hi, half_mfma<A, B>(a.lo, b.lo, c));
}

// Adds to `c` the term of a * b that comes from one of the eight entries of 16-bit fragments. It
// uses the float32 MFMA, which keeps denormals.
template <class T> DEVICE Quad float32_mfma(Fragment a, Fragment b, Quad c, u32 entry) {
  const auto widen = [&](Fragment x) {
    return float(bits_as<T>(u16(x[entry / 2] >> entry % 2 * 16)));
  };
#if HYGON
  __builtin_trap();
#else
  return __builtin_amdgcn_mfma_f32_16x16x4f32(widen(a), widen(b), c, 0, 0, 0);
#endif
}

// Four results as they are stored: rounded to nearest even.
template <class T> DEVICE Vector<u32, 2> narrow(Quad x) {
  if constexpr (kHygon && kSame<T, bf16>) {
    // clang 17 would truncate.
    Vector<u32, 4> bits = bits_as<Vector<u32, 4>>(x);
    bits = x == x ? bits + 0x7fffu + (bits >> 16 & 1u) : bits | 0x400000u;
    return {pick_bytes(bits[0], bits[1], kHighHalves), pick_bytes(bits[2], bits[3], kHighHalves)};
  }
  return bits_as<Vector<u32, 2>>(__builtin_convertvector(x, Vector<T, 4>));
}

// The inverse of `narrow`.
template <class T> DEVICE Quad widen(Vector<u32, 2> words) {
  if constexpr (kSame<T, bf16>) // clang 17 crashes on a conversion of these from memory
    return bits_as<Quad>(
        Fragment{words[0] << 16, words[0] & ~0xffffu, words[1] << 16, words[1] & ~0xffffu});
  else
    return __builtin_convertvector(bits_as<Vector<T, 4>>(words), Quad);
}

// Whether weights and gradients of ordinary sizes would be flushed, and so have to be scaled up.
template <class T> constexpr bool kFlushes = kFlushesDenormals && kSame<T, f16>;

// The type of the softmax weights: that of the operands, except that FP8 weights are always e4m3,
// which has the longer mantissa.
template <class T> using Weight = __type_pack_element<sizeof(T) == 1, T, e4m3>;

// Rounds four results of one product to T, and stores them as part number `part` of an operand for
// the next product. This is how P gets from Q K^T to P V without leaving its lanes.
template <class T> DEVICE void set_operand(Fragment *line, int part, Quad x) {
  if constexpr (sizeof(T) == 1) {
#if defined(__gfx942__) || defined(__gfx950__)
    const u32 low = __builtin_amdgcn_cvt_pk_fp8_f32(x[0], x[1], bits_as<u32>(x[0]), false);
    line[part / 4][part % 4] = __builtin_amdgcn_cvt_pk_fp8_f32(x[2], x[3], low, true);
#endif
  } else {
    Vector<u32, 2> words;
    if constexpr (kSame<T, bf16> && !kCdna4) {
      // These chips have no instruction that rounds to bfloat16. Rounding ties away from zero takes
      // less than a third of the instructions that rounding to even does.
      const Vector<u32, 4> bits = bits_as<Vector<u32, 4>>(x) + 0x8000u;
      words = {pick_bytes(bits[0], bits[1], kHighHalves),
               pick_bytes(bits[2], bits[3], kHighHalves)};
    } else {
      words = narrow<T>(x);
    }
    line[part / 2][part % 2 * 2] = words[0];
    line[part / 2][part % 2 * 2 + 1] = words[1];
  }
}

// A matrix in a wave's registers, in blocks of 16 lines.
template <class Part, int kBlocks, int kParts> struct Registers {
  Part parts[kBlocks][kParts] = {};

  DEVICE Part *operator[](int block) { return parts[block]; }
  DEVICE const Part *operator[](int block) const { return parts[block]; }
};

// Lines of kWidth elements, ready to multiply.
template <class T, int kBlocks, int kWidth>
using Operand = Registers<Fragment, kBlocks, kWidth / kDepth<T>>;

// Lines of kWidth sums. Entry r of part n is number 16 * n + 4 * lane_group + r of the line.
template <int kBlocks, int kWidth> using Product = Registers<Quad, kBlocks, kWidth / kLines>;

} // namespace attnkit
