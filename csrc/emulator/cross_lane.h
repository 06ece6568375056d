// Instructions that move values between lanes. DPP is a modifier: see operands.h.
#pragma once
#include "emulator/operands.h"

namespace emulator {

inline void read_lane(Wave &wave, const Instruction &in) {
  const int lane = uniform(wave, in.operands[2]) % kLanes;
  set_scalar(wave, in.operands[0], dwords(wave, in.operands[1])[lane]);
}

inline void read_first_lane(Wave &wave, const Instruction &in) {
  set_scalar(wave, in.operands[0], dwords(wave, in.operands[1])[__builtin_ctzg(wave.exec(), 0)]);
}

inline void write_lane(Wave &wave, const Instruction &in) {
  const int lane = uniform(wave, in.operands[2]) % kLanes;
  wave.v[in.operands[0].index][lane] = u32(uniform(wave, in.operands[1]));
}

// Counts the mask's bits below each lane. The variant is the lane of the mask's first bit.
inline void count_lower_bits(Wave &wave, const Instruction &in) {
  const auto mask = read<u32>(wave, in, 0);
  auto sum = read<u32>(wave, in, 1);
  for (int lane = 0; lane < kLanes; ++lane)
    sum[lane] += __builtin_popcountll(u64(mask[lane]) << in.variant & ((1ull << lane) - 1));
  write(wave, in, sum);
}

// Swaps the odd rows of the first register with the even rows of the second. The variant is the
// length of a row.
inline void swap_rows(Wave &wave, const Instruction &in) {
  if (wave.exec() != ~0ull)
    return wave.fault("rows are swapped while some lanes are inactive");
  Lanes<u32> &first = wave.v[in.operands[0].index], &second = wave.v[in.operands[1].index];
  for (u32 lane = 0; lane < kLanes; ++lane)
    if (lane & in.variant) {
      const u32 kept = first[lane];
      first[lane] = second[lane - in.variant];
      second[lane - in.variant] = kept;
    }
}

inline void swap_registers(Wave &wave, const Instruction &in) {
  const Lanes<u32> first = dwords(wave, in.operands[0]), second = dwords(wave, in.operands[1]);
  set_dwords(wave, in.operands[0].index, second, wave.exec());
  set_dwords(wave, in.operands[1].index, first, wave.exec());
}

// These go through the LDS unit, and its counter, but touch no memory.
inline void finish_permute(Wave &wave, const Instruction &in, const Lanes<u32> &result) {
  set_dwords(wave, in.operands[0].index, result, wave.exec());
  wave.issue(kLds, in.operands[0]);
}

inline void pull(Wave &wave, const Instruction &in) {
  const Lanes<u32> address = dwords(wave, in.operands[1]), data = dwords(wave, in.operands[2]);
  Lanes<u32> result;
  for (int lane = 0; lane < kLanes; ++lane) {
    const int source = (address[lane] + in.offset) / 4 % kLanes;
    result[lane] = wave.exec() >> source & 1 ? data[source] : 0;
  }
  finish_permute(wave, in, result);
}

inline void push(Wave &wave, const Instruction &in) {
  const Lanes<u32> address = dwords(wave, in.operands[1]), data = dwords(wave, in.operands[2]);
  Lanes<u32> result{};
  for_each_lane(wave.exec(),
                [&](int lane) { result[(address[lane] + in.offset) / 4 % kLanes] = data[lane]; });
  finish_permute(wave, in, result);
}

inline void swizzle(Wave &wave, const Instruction &in) {
  finish_permute(wave, in, from_source_lanes(wave, in, dwords(wave, in.operands[1])));
}

inline void add_cross_lane(Table &t) {
  t.add({read_lane}, "v_readlane_b32");
  t.add({read_first_lane}, "v_readfirstlane_b32");
  t.add({write_lane}, "v_writelane_b32");
  t.add({count_lower_bits, "", 0}, "v_mbcnt_lo_u32_b32");
  t.add({count_lower_bits, "", 32}, "v_mbcnt_hi_u32_b32");
  // With every lane active, the two modifiers change nothing.
  t.add({swap_rows, "inactive_lanes", 16}, "v_permlane16_swap_b32");
  t.add({swap_rows, "inactive_lanes", 32}, "v_permlane32_swap_b32");
  t.add({swap_registers}, "v_swap_b32");
  t.add({pull, "offset", 0, kLds}, "ds_bpermute_b32");
  t.add({push, "offset", 0, kLds}, "ds_permute_b32");
  t.add({swizzle, "swizzle", 0, kLds}, "ds_swizzle_b32");
}

} // namespace emulator
