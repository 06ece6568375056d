// Every access to LDS goes through here. Waves run one after another between barriers, so a race
// never shows in the values: it is found from each byte's last write and each wave's last read.
//
// Another wave's access is over once that wave has waited for it and then passed a barrier. A
// wave's own LDS instructions run in order, but its loads from memory to LDS overtake them.
#pragma once
#include "emulator/machine.h"

namespace emulator {

inline Queue queue_of(LdsWrite write) { return write.from_memory ? kVectorMemory : kLds; }

// Why an access by `wave` through `queue` may come before an earlier one of `other`, or null.
inline const char *disorder(const Wave &wave, Queue queue, const Wave &other, Ticket earlier) {
  if (&other == &wave)
    return earlier.queue != queue && wave.in_flight(earlier)
               ? "LDS is touched while this wave's access to it is in flight: a wait is missing"
               : nullptr;
  if (earlier.number <= other.published[earlier.queue])
    return nullptr;
  return "LDS race: another wave's access was not waited for and followed by a barrier";
}

inline const char *disorder(const Wave &wave, Queue queue, LdsWrite last) {
  return disorder(wave, queue, wave.group->waves[last.wave], {last.ticket, queue_of(last)});
}

inline bool within_lds(Wave &wave, u32 address, int bytes) {
  if (u64(address) + bytes <= wave.launch->lds_bytes)
    return true;
  wave.fault("LDS access out of bounds", address);
  return false;
}

// The bytes at `address`, or null after a fault. The instruction is issued afterwards.
inline const u8 *read_lds(Wave &wave, u32 address, int bytes) {
  if (!within_lds(wave, address, bytes))
    return nullptr;
  const LdsWrite *writes = wave.group->lds_writes + address;
  for (int i = 0; i < bytes; ++i) {
    wave.lds_read_tickets[address + i] = wave.issued[kLds] + 1;
    if (i > 0 && bits_as<u32>(writes[i]) == bits_as<u32>(writes[i - 1]))
      continue;
    const char *problem = writes[i].ticket
                              ? disorder(wave, kLds, writes[i])
                              : "LDS is read before any write to it: a barrier may be missing";
    if (problem)
      return wave.fault(problem, address + i), nullptr;
  }
  return wave.group->lds + address;
}

// Records a write through `queue`, and returns where it goes, or null after a fault.
inline u8 *claim_lds(Wave &wave, Queue queue, u32 address, int bytes, bool atomic = false) {
  if (!within_lds(wave, address, bytes))
    return nullptr;
  Group &group = *wave.group;
  for (u32 w = 0; w < group.wave_count; ++w) {
    const Wave &reader = group.waves[w];
    u32 last_read = 0;
    for (int i = 0; i < bytes; ++i)
      last_read = greater(last_read, reader.lds_read_tickets[address + i]);
    if (const char *problem = disorder(wave, queue, reader, {last_read, kLds}))
      return wave.fault(problem, address), nullptr;
  }
  for (int i = 0; i < bytes; ++i) {
    LdsWrite &last = group.lds_writes[address + i];
    if (atomic && !last.ticket)
      return wave.fault("LDS is updated before any write to it", address + i), nullptr;
    if (const char *problem = atomic && last.atomic ? nullptr : disorder(wave, queue, last))
      return wave.fault(problem, address + i), nullptr;
    last = {wave.issued[queue] + 1, wave.index, queue == kVectorMemory, atomic};
  }
  return group.lds + address;
}

// Waves that store the same value to the same place do not race with each other.
inline bool repeats_lds_write(const Wave &wave, u32 address, const u8 *data, int bytes) {
  if (u64(address) + bytes > wave.launch->lds_bytes)
    return false;
  for (int i = 0; i < bytes; ++i) {
    const LdsWrite last = wave.group->lds_writes[address + i];
    if (last.wave == wave.index || last.atomic || !disorder(wave, kLds, last) ||
        wave.group->lds[address + i] != data[i])
      return false;
  }
  return true;
}

inline void write_lds(Wave &wave, Queue queue, u32 address, const u8 *data, int bytes) {
  if (queue == kVectorMemory || !repeats_lds_write(wave, address, data, bytes))
    if (u8 *place = claim_lds(wave, queue, address, bytes))
      __builtin_memcpy(place, data, bytes);
}

} // namespace emulator
