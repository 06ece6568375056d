// Lanes, waits, barriers and instruction order on a 64-lane wave.
#pragma once
#include "common/platform.h"

// `waves` for each SIMD sets the register budget: 512 for one, 256 for two, 168 for three.
#define KERNEL(threads, waves)                                                                     \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads),                 \
                            amdgpu_waves_per_eu(waves))) void
#define SHARED __attribute__((shared))
#define UNROLL _Pragma("unroll")

namespace attnkit {

constexpr int kWaveSize = 64;

#ifdef __gfx950__
constexpr bool kCdna4 = true;
#else
constexpr bool kCdna4 = false;
#endif
// Whether the 16-bit MFMA flushes denormals: see denormals.h.
#if defined(__gfx90a__) && !HYGON
constexpr bool kFlushesDenormals = true;
#else
constexpr bool kFlushesDenormals = false;
#endif
#if HYGON
constexpr bool kHygon = true; // see hygon.h
#else
constexpr bool kHygon = false;
#endif
constexpr int kChipLdsBytes = (kCdna4 ? 160 : 64) * 1024;

template <class A, class B> constexpr bool kSame = __is_same(A, B);
template <class To, class From> DEVICE To bits_as(From x) { return __builtin_bit_cast(To, x); }
template <class T, int kSize> using Vector = T __attribute__((ext_vector_type(kSize)));

using LdsPointer = __attribute__((address_space(3))) u8 *;

template <class T> DEVICE __attribute__((address_space(3))) T &lds_at(LdsPointer address) {
  return *reinterpret_cast<__attribute__((address_space(3))) T *>(address);
}

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 lane_index() { return thread_index() % kWaveSize; }
DEVICE u32 wave_index() { return __builtin_amdgcn_readfirstlane(thread_index() / kWaveSize); }

// The x axis holds fewer than 2^32 threads, so large grids fold into y: see `folded_grid`.
DEVICE u32 workgroup_index() {
  return __builtin_amdgcn_workgroup_id_x() + (__builtin_amdgcn_workgroup_id_y() << 22);
}

DEVICE bool unlikely(bool condition) { return __builtin_expect(condition, false); }

// Returns `x`, and hides its origin from the compiler. What is computed from the result cannot be
// hoisted out of a loop, where it would occupy a register throughout.
template <class T> DEVICE T pinned(T x) {
  asm volatile("" : "+v"(x));
  return x;
}

// clang 17 crashes on the ballot of a test for NaN, unless it cannot see what the vote is.
DEVICE u64 ballot(bool vote) {
  return __builtin_amdgcn_ballot_w64(__clang_major__ < 18 ? pinned(u32(vote)) != 0 : vote);
}

// The value of `x` in the lane whose index is this lane's XOR `flip`.
DEVICE float exchange(float x, u32 flip) {
  const u32 lane = pinned(thread_index()) % kWaveSize;
  return bits_as<float>(__builtin_amdgcn_ds_bpermute((lane ^ flip) * 4, bits_as<int>(x)));
}

DEVICE float wave_max(float x) {
  UNROLL for (u32 flip = 1; flip < kWaveSize; flip *= 2) { x = fast_max(x, exchange(x, flip)); }
  return x;
}
DEVICE float wave_sum(float x) {
  UNROLL for (u32 flip = 1; flip < kWaveSize; flip *= 2) { x += exchange(x, flip); }
  return x;
}

DEVICE float not_a_number() { return __builtin_nanf(""); }

// The kernel's argument, read afresh, so that nothing computed from it earlier stays in registers.
template <class Params> DEVICE const Params &reread(const Params &) {
  auto address = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(address));
  return *(const Params *)address;
}

// The compiler moves no instruction across this point.
DEVICE void keep_order() { __builtin_amdgcn_sched_barrier(0); }

// Waits until at most this many global and LDS operations are in flight. Each kind ends in order.
template <int kGlobal, int kLds> DEVICE void wait_for() {
  constexpr int global = lesser(kGlobal, 63), lds = lesser(kLds, 15), exports = 7;
  __builtin_amdgcn_s_waitcnt((global & 15) | exports << 4 | lds << 8 | (global >> 4) << 14);
}
template <int kYounger> DEVICE void wait_for_lds() { wait_for<63, kYounger>(); }
template <int kYounger> DEVICE void wait_for_global() { wait_for<kYounger, 15>(); }

// Orders LDS accesses among the workgroup's waves. Global loads stay in flight across it.
DEVICE void barrier() {
  keep_order();
  asm volatile("" ::: "memory");
  wait_for<63, 0>();
  __builtin_amdgcn_s_barrier();
  asm volatile("" ::: "memory");
  keep_order();
}

// Whether any lane of the workgroup votes yes. It overwrites the first bytes of LDS, which no wave
// may be using, and leaves them free again.
template <int kWaves> DEVICE bool workgroup_any(bool vote, LdsPointer lds) {
  const bool own = ballot(vote);
  if constexpr (kWaves == 1)
    return own;
  lds_at<u32>(lds + 4 * wave_index()) = own;
  barrier();
  const bool any = ballot(lds_at<u32>(lds + 4 * (lane_index() % kWaves)));
  barrier();
  return any;
}

template <int kValue> struct Constant {
  DEVICE constexpr operator int() const { return kValue; }
};

// A loop whose index can be a template argument or an instruction's immediate.
template <int kCount, class Body> DEVICE void repeat(Body body) {
  if constexpr (kCount > 0) {
    repeat<kCount - 1>(body);
    [[clang::always_inline]] body(Constant<kCount - 1>{});
  }
}

} // namespace attnkit
