// The instructions that kernels for every chip may use, one wrapper each. Where a chip lacks one,
// its wrapper does the same job in another way. `Chip` comes from backends/cuda/chips.py.
#pragma once
#include "common/platform.h"

// A kernel parameter whose address may be taken without a copy to local memory.
#define PARAMETER const __grid_constant__

namespace attnkit {

constexpr u32 kAllLanes = 0xffffffffu;
constexpr int kGroupThreads = 128; // a warpgroup

struct Float16 {
  DEVICE static u32 pack(float low, float high) {
    u32 pair;
    // The instruction that rounds two at once came with bfloat16.
    if constexpr (Chip::kBfloat16)
      asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    else
      asm("{.reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2;\n"
          "mov.b32 %0, {low, high};}"
          : "=r"(pair)
          : "f"(low), "f"(high));
    return pair;
  }
  DEVICE static u32 multiply(u32 a, u32 b) {
    u32 pair;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
    return pair;
  }
  DEVICE static float widen(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

// To the nearest, and to even at a tie. Turing needs it for the gradient of a bfloat16 mask.
DEVICE u32 round_to_bfloat16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

struct BFloat16 {
  DEVICE static u32 pack(float low, float high) {
    if constexpr (!Chip::kBfloat16)
      return round_to_bfloat16(low) | round_to_bfloat16(high) << 16;
    u32 pair;
    if constexpr (Chip::kBfloat16)
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
  }
  DEVICE static float widen(u16 bits) { return __uint_as_float(u32(bits) << 16); }
};

// An 8-bit float. float16 holds each of its values exactly.
template <bool kE5m2> struct Float8 {
  // Four bytes as two float16 pairs. It needs Chip::kFp8; `widen_four` does not.
  DEVICE static uint2 widen(u32 bytes) {
    uint2 pairs;
#define ATTNKIT_WIDEN(type)                                                                        \
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;\n"                                           \
      "cvt.rn.f16x2." type " %0, low; cvt.rn.f16x2." type " %1, high;}"                            \
      : "=r"(pairs.x), "=r"(pairs.y)                                                               \
      : "r"(bytes))
    if constexpr (kE5m2)
      ATTNKIT_WIDEN("e5m2x2");
    else
      ATTNKIT_WIDEN("e4m3x2");
#undef ATTNKIT_WIDEN
    return pairs;
  }
};
using Float8E4m3 = Float8<false>;
using Float8E5m2 = Float8<true>;

DEVICE int lane_index() { return threadIdx.x % 32; }

// The same, read anew each time, so that nothing worked out from it is held in a register.
DEVICE u32 fresh_lane_index() {
  u32 lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  return lane;
}

// Tells the compiler that all lanes hold this value, so that it can use uniform registers.
DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// The value of the lane that has this one's place in another of the warp's eight quads.
DEVICE u32 from_quad(u32 value, int quad) {
  constexpr int kKeepLowBits = 3 << 8 | 31;
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, %2, 0xffffffff;"
               : "+r"(value)
               : "r"(4 * quad), "n"(kKeepLowBits));
  return value;
}

DEVICE u32 shared_address(const void *pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <class Layout> DEVICE Layout &dynamic_shared() {
  extern __shared__ __align__(1024) u8 dynamic_shared_bytes[];
  return *reinterpret_cast<Layout *>(dynamic_shared_bytes);
}

// The same, at the cost of a register. The assembler otherwise asks for the address in each step.
template <class Layout> DEVICE Layout &held_dynamic_shared() {
  const u32 kibibytes = uniform(shared_address(&dynamic_shared<Layout>()) / 1024);
  return *static_cast<Layout *>(__cvta_shared_to_generic(kibibytes % 256 * 1024));
}

// A kernel launched with `overlap` may start once all blocks of the one before it have allowed it.
// Only Hopper's are launched so.
DEVICE void allow_overlap() {
  if constexpr (Chip::kHopper)
    asm volatile("griddepcontrol.launch_dependents;");
}
DEVICE void wait_for_overlapped() {
  if constexpr (Chip::kHopper)
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

DEVICE void named_barrier_wait(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
// Waits as well, and says whether any of the threads votes true.
DEVICE bool named_barrier_any(int id, int threads, bool vote) {
  u32 any;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p;\n"
               "selp.b32 %0, 1, 0, p;}"
               : "=r"(any)
               : "r"(id), "r"(threads), "r"(u32(vote))
               : "memory");
  return any;
}
DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

DEVICE void load_matrices(u32 (&x)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(address)
               : "memory");
}

DEVICE uint4 load_shared(u32 address) {
  uint4 x;
  asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(address)
               : "memory");
  return x;
}
DEVICE void store_shared(u32 address, uint4 x) {
  asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(x.x), "r"(x.y),
               "r"(x.z), "r"(x.w)
               : "memory");
}
DEVICE void store_shared(u32 address, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

DEVICE void load_matrices_transposed(u32 (&x)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
               : "r"(address)
               : "memory");
}

// Starts copying 16 bytes, or writing zeros without touching `source`. A chip without
// asynchronous copies has finished on return.
DEVICE void start_copy(u32 destination, const void *source, bool present) {
  if constexpr (Chip::kAsyncCopies)
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
                 "l"(source), "r"(present ? 16 : 0)
                 : "memory");
  else
    store_shared(destination, present ? __ldg(static_cast<const uint4 *>(source)) : uint4{});
}
DEVICE void wait_for_copies() {
  if constexpr (Chip::kAsyncCopies)
    asm volatile("cp.async.wait_all;" ::: "memory");
}
// Makes a group of the copies that the thread has started since its last group.
DEVICE void commit_copies() {
  if constexpr (Chip::kAsyncCopies)
    asm volatile("cp.async.commit_group;" ::: "memory");
}
// Waits for all of the thread's groups but the latest kPending.
template <int kPending> DEVICE void wait_for_copy_groups() {
  if constexpr (Chip::kAsyncCopies)
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

} // namespace attnkit
