// Loads, stores and atomics on global memory. They take effect at once; only their results wait.
#pragma once
#include "emulator/addressing.h"
#include "emulator/races.h"
#include "emulator/transfer.h"

namespace emulator {

inline void scalar_load(Wave &wave, const Instruction &in) {
  const Operand &result = in.operands[0];
  const u64 address = uniform(wave, in.operands[1]) + uniform(wave, in.operands[2]) + in.offset;
  if (address % 4)
    return wave.fault("a scalar load is not aligned to 4 bytes", address);
  if (const u8 *data = locate(wave, address, 4 * result.count, false))
    __builtin_memcpy(wave.s + result.index, data, 4 * result.count);
  wave.issue(kScalarMemory, result);
}

// What a range check cuts off reads as zero.
template <class Space>
void fetch(Wave &wave, const Instruction &in, Addressing at, int lane, u8 (&data)[kMaxTransfer]) {
  const Span found = Space::find(wave, in, at, lane, transfer_of(in).bytes, false);
  __builtin_memset(data, 0, kMaxTransfer);
  if (found.bytes)
    __builtin_memcpy(data, found.data, found.bytes);
}

template <class Space> void load(Wave &wave, const Instruction &in) {
  for_each_lane(wave.exec(), [&](int lane) {
    u8 data[kMaxTransfer];
    fetch<Space>(wave, in, {in.operands[1], in.operands + 2}, lane, data);
    to_registers(wave, in.operands[0].index, lane, transfer_of(in), data);
  });
  wave.issue(kVectorMemory, in.operands[0]);
}

// Lanes land side by side from M0 on. The instruction's offset moves both source and destination.
template <class Space> void load_to_lds(Wave &wave, const Instruction &in) {
  const int bytes = transfer_of(in).bytes;
  for_each_lane(wave.exec(), [&](int lane) {
    u8 data[kMaxTransfer];
    fetch<Space>(wave, in, {in.operands[0], in.operands + 1}, lane, data);
    write_lds(wave, kVectorMemory, wave.s[kM0] + in.offset + lane * bytes, data, bytes);
  });
  wave.issue(kVectorMemory);
}

template <class Space> void store_lanes(Wave &wave, const Instruction &in) {
  const Addressing at{in.operands[Space::kDataFirst], in.operands + 2};
  for_each_lane(wave.exec(), [&](int lane) {
    u8 data[kMaxTransfer];
    from_registers(wave, in.operands[!Space::kDataFirst].index, lane, transfer_of(in), data);
    const Span found = Space::find(wave, in, at, lane, transfer_of(in).bytes, true);
    if (found.bytes)
      __builtin_memcpy(found.data, data, found.bytes);
  });
  wave.issue(kVectorMemory);
}

// A global atomic that returns names its destination first; a buffer one returns in its data.
template <class Space> void atomic(Wave &wave, const Instruction &in) {
  const Operand *operands = in.operands + (in.returns && !Space::kDataFirst);
  const Addressing at{operands[Space::kDataFirst], operands + 2};
  const Lanes<u32> data = dwords(wave, operands[!Space::kDataFirst]);
  for_each_lane(wave.exec(), [&](int lane) {
    const Span found = Space::find(wave, in, at, lane, 4, true);
    const u32 old = found.bytes ? update(Atomic(in.variant), found.data, data[lane]) : 0;
    if (in.returns)
      wave.v[in.operands[0].index][lane] = old;
  });
  wave.issue(kVectorMemory, in.returns ? in.operands[0] : Operand{});
}

template <class Space> void add_space(Table &t, const char *space, const char *modifiers) {
  struct Named {
    const char *load, *store;
    Transfer transfer;
  };
  constexpr Named kTransfers[] = {{"ubyte", "byte", {1}},
                                  {"sbyte", nullptr, {1, true}},
                                  {"ushort", "short", {2}},
                                  {"sshort", nullptr, {2, true}},
                                  {"dword", "dword", {4}},
                                  {"dwordx2", "dwordx2", {8}},
                                  {"dwordx3", "dwordx3", {12}},
                                  {"dwordx4", "dwordx4", {16}},
                                  {"short_d16", nullptr, {2, false, Transfer::kLow}},
                                  {"ubyte_d16_hi", "byte_d16_hi", {1, false, Transfer::kHigh}},
                                  {"short_d16_hi", "short_d16_hi", {2, false, Transfer::kHigh}}};
  for (const auto [loaded, stored, transfer] : kTransfers) {
    t.add({load<Space>, modifiers, transfer, kVectorMemory}, space, "_load_", loaded);
    if (stored)
      t.add({store_lanes<Space>, modifiers, transfer}, space, "_store_", stored);
  }
  if constexpr (!kSame<Space, Scratch>) {
    t.add({load_to_lds<Space>, modifiers, Transfer{4}}, space, "_load_lds_dword");
    if (t.chip == Chip::gfx950)
      t.add({load_to_lds<Space>, modifiers, Transfer{16}}, space, "_load_lds_dwordx4");
    constexpr const char *kAtomics[] = {"add",  "add_f32", "smin", "smax", "umin",
                                        "umax", "and",     "or",   "xor",  "swap"};
    for (u32 kind = kAdd; kind <= kSwap; ++kind)
      t.add({atomic<Space>, modifiers, kind}, space, "_atomic_", kAtomics[kind]);
  }
}

inline void add_memory(Table &t) {
  constexpr const char *kWidths[] = {"", "x2", "x4", "x8", "x16"};
  for (const char *width : kWidths)
    t.add({scalar_load, "offset cache"}, "s_load_dword", width);
  add_space<Global>(t, "global", "offset cache");
  add_space<Scratch>(t, "scratch", "offset cache");
  add_space<Buffer>(t, "buffer", "offset cache offen");
  // There is no cache to write back or to invalidate.
  constexpr const char *kCacheControls[] = {"wbl2", "inv", "invl2", "wbinvl1", "wbinvl1_vol"};
  for (const char *name : kCacheControls)
    t.add({[](Wave &, const Instruction &) {}, "cache"}, "buffer_", name);
}

} // namespace emulator
