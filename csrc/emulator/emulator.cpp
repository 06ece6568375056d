// The emulator's entry points, and the loop that runs one workgroup.
#include "emulator/cross_lane.h"
#include "emulator/integer.h"
#include "emulator/lds.h"
#include "emulator/matrix.h"
#include "emulator/memory.h"
#include "emulator/packed.h"

namespace emulator {
namespace {

// What a register holds before it is written: NaN as a float32, a float16 and a bfloat16.
constexpr u32 kPoison = 0x7fc17fc1;

// Hands out the workspace, or with a null one measures it.
struct Arena {
  u8 *base;
  u64 used = 0;

  template <class T> T *take(u64 count) {
    T *start = base ? reinterpret_cast<T *>(base + used) : nullptr;
    used += (count * sizeof(T) + 63) / 64 * 64;
    return start;
  }
};

struct Workspace {
  Group group;
  u8 *scratch;
  u32 *read_tickets;

  Workspace(const Launch &launch, Arena &arena) {
    const u64 waves = (launch.threads + kLanes - 1) / kLanes;
    group = {arena.take<Wave>(waves), u32(waves), arena.take<u8>(launch.lds_bytes),
             arena.take<LdsWrite>(launch.lds_bytes)};
    scratch = arena.take<u8>(waves * kLanes * launch.scratch_bytes);
    read_tickets = arena.take<u32>(waves * launch.lds_bytes);
  }
};

void start(Launch &launch, Workspace &space, u32 index) {
  Wave &wave = space.group.waves[index];
  wave.launch = &launch;
  wave.group = &space.group;
  wave.index = index;
  wave.scratch = space.scratch + u64(index) * kLanes * launch.scratch_bytes;
  wave.lds_read_tickets = space.read_tickets + u64(index) * launch.lds_bytes;
  __builtin_memcpy(wave.s, launch.first_scalars, sizeof wave.s);
  for (Lanes<u32> &lanes : wave.v)
    for (u32 &x : lanes.at)
      x = kPoison;
  for (int lane = 0; lane < kLanes; ++lane)
    wave.v[0][lane] = index * kLanes + lane;
  wave.set_pair(kExec, ~0ull >> (kLanes - lesser<u32>(launch.threads - index * kLanes, kLanes)));
}

// A load may aim at the destination of an earlier one in its queue, as they land in order.
bool touches_register_in_flight(const Wave &wave, const Instruction &in) {
  for (const Operand &operand : in.operands) {
    const Ticket *tickets = operand.kind == Operand::kScalar ? wave.s_ticket : wave.v_ticket;
    const Queue harmless = &operand == in.operands ? in.loads_through : kNoQueue;
    for (int i = operand.index; i < operand.index + operand.count; ++i)
      if (wave.in_flight(tickets[i]) && tickets[i].queue != harmless)
        return true;
  }
  return false;
}

void run_to_barrier(Wave &wave, u64 &budget) {
  Launch &launch = *wave.launch;
  while (wave.state == Wave::kRunning && !launch.fault.message) {
    if (wave.next >= launch.program_size)
      return wave.fault("the wave ran off the end of the program");
    wave.current = wave.next++;
    const Instruction &in = launch.program[wave.current];
    if (budget-- == 0)
      return wave.fault("the workgroup does not end");
    if (touches_register_in_flight(wave, in))
      return wave.fault("a register is touched while its load is in flight: a wait is missing");
    if (launch.counts)
      ++launch.counts[wave.current].executed;
    in.run(wave, in);
  }
}

// Returns whether any wave goes on. One that has ended no longer counts at barriers.
bool release_barrier(Group &group) {
  bool any = false;
  for (u32 w = 0; w < group.wave_count; ++w) {
    Wave &wave = group.waves[w];
    __builtin_memcpy(wave.published, wave.retired, sizeof wave.published);
    if (wave.state == Wave::kAtBarrier) {
      wave.state = Wave::kRunning;
      any = true;
    }
  }
  return any;
}

} // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// For Python to check its copies of the structs against.
EXPORT const u32 struct_sizes[] = {sizeof(Instruction), sizeof(Region), sizeof(Launch),
                                   sizeof(Table)};

EXPORT void fill_table(Table *table) {
  add_control(*table);
  add_scalar_arithmetic(*table);
  add_bitwise(*table);
  add_integer_arithmetic(*table);
  add_float_arithmetic(*table);
  add_conversions(*table);
  add_comparisons(*table);
  add_packed(*table);
  add_cross_lane(*table);
  add_matrix(*table);
  add_lds(*table);
  add_memory(*table);
}

EXPORT u64 workspace_bytes(const Launch *launch) {
  Arena arena{nullptr};
  Workspace(*launch, arena);
  return arena.used;
}

EXPORT void run_group(Launch *launch) {
  Arena arena{launch->workspace};
  Workspace space(*launch, arena);
  __builtin_memset(arena.base, 0, arena.used);
  for (u32 w = 0; w < space.group.wave_count; ++w)
    start(*launch, space, w);
  u64 budget = launch->instruction_limit;
  do {
    for (u32 w = 0; w < space.group.wave_count; ++w)
      run_to_barrier(space.group.waves[w], budget);
  } while (!launch->fault.message && release_barrier(space.group));
}

} // namespace emulator
