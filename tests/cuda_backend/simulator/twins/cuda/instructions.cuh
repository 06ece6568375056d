// csrc/cuda/instructions.cuh for the CPU, after the PTX manual. A copy spoils its destination when
// it starts, and lands only with the arrival or the wait that follows it.
#pragma once
#include "builtins.h"
#include "common/platform.h"

#define PARAMETER const

namespace attnkit {

constexpr u32 kAllLanes = 0xffffffffu;
constexpr int kGroupThreads = 128;

struct Float16 {
  static u32 round(float x) { return __builtin_bit_cast(u16, _Float16(x)); }
  static u32 pack(float low, float high) { return round(low) | round(high) << 16; }
  static float widen(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
  static u32 multiply(u32 a, u32 b) {
    return pack(widen(a) * widen(b), widen(a >> 16) * widen(b >> 16));
  }
};

struct BFloat16 {
  static u32 round(float x) {
    const u32 bits = __float_as_uint(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
  static u32 pack(float low, float high) { return round(low) | round(high) << 16; }
  static float widen(u16 bits) { return __uint_as_float(u32(bits) << 16); }
};

template <bool kE5m2> struct Float8 {
  static float value(u8 bits) {
    if (kE5m2)
      return Float16::widen(bits << 8);
    const float size = (bits & 0x7f) == 0x7f ? __builtin_nanf("") : Float16::widen(bits % 128 << 7);
    return bits & 0x80 ? -256 * size : 256 * size;
  }
  static uint2 widen(u32 bytes) {
    return {Float16::pack(value(bytes), value(bytes >> 8)),
            Float16::pack(value(bytes >> 16), value(bytes >> 24))};
  }
};
using Float8E4m3 = Float8<false>;
using Float8E5m2 = Float8<true>;

inline int lane_index() { return threadIdx.x % 32; }
inline u32 fresh_lane_index() { return lane_index(); }
inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
inline u32 from_quad(u32 value, int quad) {
  return __shfl_sync(kAllLanes, value, 4 * quad + lane_index() % 4);
}

inline u32 shared_address(const void *pointer) {
  return static_cast<const u8 *>(pointer) - machine::shared_memory + machine::kSharedBase;
}
template <class Layout> Layout &dynamic_shared() {
  return *reinterpret_cast<Layout *>(machine::shared_at(machine::kSharedBase, sizeof(Layout)));
}
template <class Layout> Layout &held_dynamic_shared() { return dynamic_shared<Layout>(); }

inline void allow_overlap() {}
inline void wait_for_overlapped() {}
inline void named_barrier_wait(int id, int threads) { machine::barrier(id, threads, true); }
inline bool named_barrier_any(int id, int threads, bool vote) {
  static bool any[16];
  any[id] |= vote;
  named_barrier_wait(id, threads);
  const bool result = any[id];
  named_barrier_wait(id, threads);
  any[id] = false;
  named_barrier_wait(id, threads);
  return result;
}
inline void named_barrier_arrive(int id, int threads) { machine::barrier(id, threads, false); }

inline uint4 &shared_unit(u32 address) {
  if (address % 16)
    machine::fault("a misaligned access to shared memory");
  return *reinterpret_cast<uint4 *>(machine::shared_at(address, 16));
}
inline uint4 load_shared(u32 address) { return shared_unit(address); }
inline void store_shared(u32 address, uint4 x) { shared_unit(address) = x; }
inline void store_shared(u32 address, u32 word) {
  *reinterpret_cast<u32 *>(machine::shared_at(address, 4)) = word;
}

inline void start_copy(u32 destination, const void *source, bool present) {
  const uint4 data = present ? __ldg(static_cast<const uint4 *>(source)) : uint4{};
  if (!Chip::kAsyncCopies)
    return store_shared(destination, data);
  store_shared(destination, {~0u, ~0u, ~0u, ~0u});
  machine::defer(machine::kCopies, [=] { store_shared(destination, data); });
}

// Returns how many groups the thread has made.
inline u32 &end_copy_group() {
  static u32 groups[1024];
  machine::commit(machine::kCopies);
  return ++groups[threadIdx.x];
}
inline void wait_for_copies() { end_copy_group(), machine::complete(machine::kCopies, 0); }
inline void commit_copies() { end_copy_group(); }
template <int kPending> void wait_for_copy_groups() {
  machine::complete(machine::kCopies, kPending);
}

// A test may switch this on. A bank conflict is no error, but it halves a read's speed at least.
constexpr bool kFaultsOnBankConflicts = false;
inline void check_banks(machine::Lanes<u32> rows) {
  u32 used = 0;
  for (int lane = 0; kFaultsOnBankConflicts && lane < 32; ++lane)
    used |= 1u << (lane / 8 * 8 + rows[lane] / 16 % 8);
  if (kFaultsOnBankConflicts && ~used)
    machine::fault("a bank conflict");
}

// Lanes 8i to 8i + 7 name the rows of matrix i. Each lane holds one word of each matrix.
inline u32 &matrix_word(machine::Lanes<u32> rows, int matrix) {
  const u32 row = rows[matrix * 8 + lane_index() / 4];
  return reinterpret_cast<u32 *>(machine::shared_at(row, 16))[lane_index() % 4];
}
inline void load_matrices(u32 (&x)[4], u32 address) {
  const auto rows = machine::all_lanes(address);
  check_banks(rows);
  for (int i = 0; i < 4; ++i)
    x[i] = matrix_word(rows, i);
}
inline void load_matrices_transposed(u32 (&x)[4], u32 address) {
  const auto rows = machine::all_lanes(address);
  check_banks(rows);
  for (int i = 0; i < 4; ++i) {
    const auto element = [&](int row) {
      return reinterpret_cast<u16 *>(&shared_unit(rows[i * 8 + row]))[lane_index() / 4];
    };
    x[i] = element(lane_index() % 4 * 2) | u32(element(lane_index() % 4 * 2 + 1)) << 16;
  }
}

} // namespace attnkit
