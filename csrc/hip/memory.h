// Access to global memory through buffer instructions. Their range check replaces the branches at
// the edge of a tensor.
#pragma once
#include "hip/buffer_instructions.h"
#include "hip/mfma.h"

namespace attnkit {

// gfx950 only. In each 16 lanes, entry e of lane i is entry i % 4 at lane 4 * e + i / 4's address.
// Without `__restrict` the compiler would first wait for every load that is on its way to LDS.
DEVICE Vector<short, 4> read_transposed(LdsPointer __restrict address) {
#ifdef __gfx950__
  return __builtin_amdgcn_ds_read_tr16_b64_v4i16(
      reinterpret_cast<__attribute__((address_space(3))) Vector<short, 4> *>(address));
#else
  __builtin_trap();
#endif
}

template <int kBytes> using Words = Vector<u32, kBytes / 4>;

// Past `bytes`, loads give zero and stores do nothing. Both arguments are the same in all lanes.
class Buffer {
public:
  static constexpr u32 kOutside = 1u << 31;

  DEVICE Buffer(const void *base, u32 bytes) : resource_(raw::describe(base, bytes)) {}

  template <class T> DEVICE T load(u32 offset) const {
    if constexpr (sizeof(T) == 16)
      return bits_as<T>(RAW_BUFFER(load_b128)(resource_, offset, 0, 0));
    else if constexpr (sizeof(T) == 8)
      return bits_as<T>(RAW_BUFFER(load_b64)(resource_, offset, 0, 0));
    else if constexpr (sizeof(T) == 4)
      return bits_as<T>(RAW_BUFFER(load_b32)(resource_, offset, 0, 0));
    else
      return bits_as<T>(RAW_BUFFER(load_b16)(resource_, offset, 0, 0));
  }

  // Lane n's bytes go to `to` + n * kBytes, past the registers. Sizes: 4, and 16 on gfx950.
  template <int kBytes, int kImmediate> DEVICE void copy(LdsPointer to, u32 offset) const {
#if defined(__gfx942__) || defined(__gfx950__)
    // The instruction adds its immediate to both addresses.
    static_assert(kImmediate < 4096);
    if constexpr (kBytes == 4)
      __builtin_amdgcn_raw_ptr_buffer_load_lds(resource_, to - kImmediate, 4, offset, 0, kImmediate,
                                               0);
#endif
#ifdef __gfx950__
    if constexpr (kBytes == 16)
      __builtin_amdgcn_raw_ptr_buffer_load_lds(resource_, to - kImmediate, 16, offset, 0,
                                               kImmediate, 0);
#endif
  }

  DEVICE void store(u32 offset, Words<8> x) const {
    RAW_BUFFER(store_b64)(x, resource_, offset, 0, 0);
  }
  DEVICE void store(u32 offset, float x) const {
    RAW_BUFFER(store_b32)(bits_as<u32>(x), resource_, offset, 0, 0);
  }
  DEVICE void add(u32 offset, float x) const { RAW_BUFFER_ADD(x, resource_, offset, 0, 0); }

private:
  raw::Descriptor resource_;
};

DEVICE void atomic_add(float *address, float x) {
  __builtin_amdgcn_global_atomic_fadd_f32((__attribute__((address_space(1))) float *)address, x);
}

// Up to 256 evenly spaced rows of kChannels elements. All that lies beyond them reads as zero.
// The stride is at least a row, and at most 4 MiB so that offsets stay below `kOutside`.
template <class T, int kChannels> struct RowWindow {
  Buffer buffer;
  u32 stride; // in bytes

  // `load` and `copy` read kBytes at byte kFirst + `byte` of a row. `byte` is below kSpan.
  template <int kBytes, int kFirst, int kSpan> DEVICE Words<kBytes> load(u32 row, u32 byte) const {
    return buffer.load<Words<kBytes>>(guarded<kFirst, kSpan>(byte, row * stride + byte) + kFirst);
  }

  // Copies to the LDS address `to` + kAhead. kAhead goes into the instruction's immediate, so
  // copies that differ only in it share the register that holds `to`. The immediate is added to the
  // global address too, so it is first subtracted from the offset. That cannot make the offset
  // negative if rows are at least kSpan bytes long.
  template <int kBytes, int kFirst, int kSpan, int kAhead>
  DEVICE void copy(LdsPointer to, u32 row, u32 byte) const {
    constexpr int kMoved = kChannels * sizeof(T) >= kSpan ? kAhead : 0;
    const u32 offset = guarded<kFirst, kSpan>(byte, row * stride + byte - kMoved);
    buffer.copy<kBytes, kFirst + kMoved>(to + kAhead, offset);
  }

private:
  template <int kFirst, int kSpan> DEVICE static u32 guarded(u32 byte, u32 offset) {
    constexpr int kLeft = kChannels * int(sizeof(T)) - kFirst;
    return kSpan <= kLeft || int(byte) < kLeft ? offset : Buffer::kOutside;
  }
};

// A (length, kChannels) matrix in global memory.
template <class T, int kChannels> struct Rows {
  const T *data;
  u32 stride; // in bytes
  int length;

  // All rows as one buffer. They must take less than 2 GiB.
  DEVICE Buffer whole() const { return Buffer(data, length * stride); }

  DEVICE RowWindow<T, kChannels> window(u32 first, int rows) const {
    const u8 *base = reinterpret_cast<const u8 *>(data) + u64(first) * stride;
    // Not `clamp`: it becomes a vector instruction, and a buffer must be in scalar registers.
    const u32 count = lesser(length, int(first) + rows) - lesser(length, int(first));
    return {Buffer(base, count * stride), stride};
  }
};

} // namespace attnkit
