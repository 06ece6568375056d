// How the bytes of one lane's memory access map to its registers, for LDS and global memory alike.
#pragma once
#include "emulator/operands.h"

namespace emulator {

constexpr int kMaxTransfer = 16;

// The variant of a load or a store.
struct Transfer {
  enum Half : u8 { kWhole, kLow, kHigh };

  u8 bytes;
  bool sign_extend = false;
  Half half = kWhole;
  u8 pair_stride = 0; // for ds_read2 and ds_write2: the unit of their offsets, in accesses

  operator u32() const { return bits_as<u32>(*this); }
};
inline Transfer transfer_of(const Instruction &in) { return bits_as<Transfer>(in.variant); }

// All three chips have ECC on their registers, with which a load to one half zeroes the other.
inline void to_registers(Wave &wave, int first, int lane, Transfer transfer, const u8 *data) {
  if (transfer.bytes >= 4) {
    for (int i = 0; i < transfer.bytes / 4; ++i)
      __builtin_memcpy(&wave.v[first + i][lane], data + 4 * i, 4);
    return;
  }
  u32 x = transfer.bytes == 1 ? data[0] : data[0] | data[1] << 8;
  if (transfer.sign_extend)
    x = bit_field<i32>(x, 0, 8 * transfer.bytes);
  wave.v[first][lane] = transfer.half == Transfer::kWhole ? x
                        : transfer.half == Transfer::kLow ? x & 0xffff
                                                          : x << 16;
}

inline void from_registers(const Wave &wave, int first, int lane, Transfer transfer, u8 *data) {
  for (int i = 0; 4 * i < transfer.bytes; ++i) {
    const u32 x = wave.v[first + i][lane] >> (transfer.half == Transfer::kHigh ? 16 : 0);
    __builtin_memcpy(data + 4 * i, &x, 4);
  }
}

enum Atomic : u32 { kAdd, kAddFloat, kMinSigned, kMaxSigned, kMin, kMax, kAnd, kOr, kXor, kSwap };

// Updates the dword at `place`, and returns what it held.
inline u32 update(Atomic atomic, u8 *place, u32 x) {
  u32 old;
  __builtin_memcpy(&old, place, 4);
  const u32 results[] = {old + x,
                         bits_as<u32>(bits_as<float>(old) + bits_as<float>(x)),
                         u32(lesser<i32>(old, x)),
                         u32(greater<i32>(old, x)),
                         lesser(old, x),
                         greater(old, x),
                         old & x,
                         old | x,
                         old ^ x,
                         x};
  __builtin_memcpy(place, &results[atomic], 4);
  return old;
}

} // namespace emulator
