// Counts LDS bank conflicts. A wave's access is served in phases of a few lanes each; within one,
// a bank gives one dword in a cycle, to any number of lanes.
#pragma once
#include "emulator/machine.h"

namespace emulator {

enum class Access { kRead, kPairedRead, kWrite };

struct Phases {
  int banks, count;
  u32 lanes[4]; // of the lower half of the wave; the upper half follows in the same way
};

inline Phases phases_of(Chip chip, Access access, int bytes) {
  const bool wide = chip == Chip::gfx950 && access == Access::kRead;
  if (bytes <= 4)
    return {32, 1, {0xffffffff}};
  if (bytes == 8)
    return wide ? Phases{64, 1, {0xffffffff}} : Phases{32, 2, {0x0000ffff, 0xffff0000}};
  if (access == Access::kWrite)
    return {32, 4, {0x000000ff, 0x0000ff00, 0x00ff0000, 0xff000000}};
  if (wide && bytes == 16)
    return {64, 2, {0x0ff0f00f, 0xf00f0ff0}};
  return {32, 4, {0x00f0000f, 0x000f00f0, 0xf0000f00, 0x0f00f000}};
}

inline int cycles_of(u64 lanes, const Lanes<u32> &address, int bytes, int banks) {
  u32 served[64][kLanes];
  int depth[64] = {}, cycles = 1;
  for_each_lane(lanes, [&](int lane) {
    for (u32 dword = address[lane] / 4; dword <= (address[lane] + bytes - 1) / 4; ++dword) {
      const int bank = dword % banks;
      int i = 0;
      while (i < depth[bank] && served[bank][i] != dword)
        ++i;
      served[bank][i] = dword;
      depth[bank] = greater(depth[bank], i + 1);
      cycles = greater(cycles, depth[bank]);
    }
  });
  return cycles;
}

// Adds the cycles beyond one for each phase to the current instruction's count.
inline void count_conflicts(Wave &wave, Access access, const Lanes<u32> &address, int bytes) {
  if (!wave.launch->counts)
    return;
  const Phases phases = phases_of(wave.launch->chip, access, bytes);
  for (int half = 0; half < kLanes; half += 32)
    for (int phase = 0; phase < phases.count; ++phase) {
      const u64 lanes = u64(phases.lanes[phase]) << half & wave.exec();
      wave.launch->counts[wave.current].conflict_cycles +=
          cycles_of(lanes, address, bytes, phases.banks) - 1;
    }
}

} // namespace emulator
