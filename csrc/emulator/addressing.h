// Where the bytes of a global, buffer or scratch access are on the host.
#pragma once
#include "emulator/operands.h"

namespace emulator {

// The host's copy of bytes that all belong to one of the arguments' tensors, or null after a fault.
inline u8 *locate(Wave &wave, u64 address, int bytes, bool writes) {
  const Launch &launch = *wave.launch;
  const u64 number = address >> kRegionShift;
  if (number < launch.region_count) {
    const Region &region = launch.regions[number];
    const u64 offset = address - region.address;
    bool inside = offset < region.size && offset + bytes <= region.size;
    for (int i = 0; inside && region.owned && i < bytes; ++i)
      inside = region.owned[offset + i];
    if (inside && writes && !region.writable)
      return wave.fault("write to a read-only argument", address), nullptr;
    if (inside)
      return region.data + offset;
  }
  return wave.fault("global access out of bounds", address), nullptr;
}

inline u8 *locate_scratch(Wave &wave, int lane, u32 offset, int bytes) {
  if (u64(offset) + bytes <= wave.launch->scratch_bytes)
    return wave.scratch + lane * wave.launch->scratch_bytes + offset;
  return wave.fault("scratch access out of bounds", offset), nullptr;
}

// One lane's access. A buffer's range check may cut it short, or leave nothing of it.
struct Span {
  u8 *data;
  int bytes;
};
inline Span span(u8 *data, int bytes) { return {data, data ? bytes : 0}; }

inline u32 lane_offset(const Wave &wave, const Operand &operand, int lane) {
  return operand.kind == Operand::kVector ? wave.v[operand.index][lane] : 0;
}

// Each address space names its operands: the vector address, and the first of the scalar ones.
struct Addressing {
  const Operand &vector;
  const Operand *scalars;
};

struct Global {
  static constexpr bool kDataFirst = false;

  static Span find(Wave &wave, const Instruction &in, Addressing at, int lane, int bytes,
                   bool writes) {
    const u64 base = at.scalars->kind == Operand::kOff
                         ? u64(wave.v[at.vector.index + 1][lane]) << 32
                         : uniform(wave, *at.scalars);
    const u64 address = base + lane_offset(wave, at.vector, lane) + in.offset;
    return span(locate(wave, address, bytes, writes), bytes);
  }
};

struct Scratch {
  static constexpr bool kDataFirst = false;

  static Span find(Wave &wave, const Instruction &in, Addressing at, int lane, int bytes, bool) {
    const u32 offset = uniform(wave, *at.scalars) + lane_offset(wave, at.vector, lane) + in.offset;
    return span(locate_scratch(wave, lane, offset, bytes), bytes);
  }
};

// Raw buffers, and the one through which gfx90a reaches scratch.
struct Buffer {
  static constexpr bool kDataFirst = true;
  static constexpr u32 kAddsLaneIndex = 1 << 23, kDataFormat = 15 << 15;

  static Span find(Wave &wave, const Instruction &in, Addressing at, int lane, int bytes,
                   bool writes) {
    const u32 *resource = wave.s + at.scalars[0].index;
    const u32 scalar_offset = uniform(wave, at.scalars[1]);
    const u32 offset = (in.offen ? lane_offset(wave, at.vector, lane) : 0) + in.offset;
    if (resource[3] & kAddsLaneIndex)
      return span(locate_scratch(wave, lane, offset + scalar_offset / kLanes, bytes), bytes);
    if (resource[1] >> 16 || !(resource[3] & kDataFormat))
      return wave.fault("the buffer has a stride, a swizzle or no data format"), Span{};
    // The range is checked dword by dword. AMD's and LLVM's documents disagree on whether the
    // scalar offset counts, and on a dword that is partly inside, so neither may matter.
    const i64 unit = lesser(bytes, 4), room = i64(resource[2]) - offset;
    const i64 least = clamp<i64>((room - scalar_offset) / unit * unit, 0, bytes);
    const i64 most = clamp<i64>((room + unit - 1) / unit * unit, 0, bytes);
    const u64 address = wave.pair(at.scalars[0].index) + scalar_offset + offset;
    if (least != most)
      return wave.fault("the range check hangs on soffset or on part of a dword", address), Span{};
    return least ? span(locate(wave, address, least, writes), least) : Span{};
  }
};

} // namespace emulator
