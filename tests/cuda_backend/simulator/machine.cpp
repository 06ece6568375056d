#include "machine.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstring>
#include <deque>
#include <random>
#include <vector>

namespace machine {

Index thread, block, block_size, grid_size;
alignas(1024) unsigned char shared_memory[kSharedLimit];

namespace {

constexpr unsigned kStackBytes = 64 * 1024, kMostThreads = 1024;

struct Deferred {
  Action action; // null ends a group
  alignas(16) unsigned char state[240];
};

struct Fiber {
  std::jmp_buf place;
  bool started = false, done = false;
  const unsigned char *flag = nullptr;
  unsigned char asleep_at = 0;
  std::deque<Deferred> queues[kQueues];

  bool ready() const { return !done && (!flag || *flag != asleep_at); }
};

struct Meeting {
  int arrived = 0;
  unsigned char round = 0;

  void join(int threads, bool wait) {
    const unsigned char joined = round;
    if (++arrived == threads)
      arrived = 0, ++round;
    else if (wait)
      sleep_while(round, joined);
  }
};

struct Warp {
  Meeting meeting;
  alignas(32) unsigned char values[2][32 * 32];
};

std::vector<Fiber> fibers;
std::vector<Warp> warps;
std::array<Meeting, 16> barriers;
std::vector<Deferred> in_flight;
std::jmp_buf scheduler;
std::mt19937 dice;
const char *failure;
unsigned shared_bytes;
void (*kernel)(void **);
void **parameters;
char stacks[kMostThreads][kStackBytes];

void fiber_main() {
  kernel(parameters);
  Fiber &self = fibers[thread.x];
  if (!self.queues[kMatmuls].empty() || !self.queues[kBulkStores].empty())
    fault("a thread ended with matmuls or stores in flight");
  self.done = true;
  _longjmp(scheduler, 1);
}

void resume(unsigned index) {
  thread.x = index;
  if (_setjmp(scheduler))
    return;
  if (fibers[index].started)
    _longjmp(fibers[index].place, 1);
  fibers[index].started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[index], 0, kStackBytes};
  makecontext(&start, fiber_main, 0);
  setcontext(&start);
}

void land_one() {
  std::swap(in_flight[dice() % in_flight.size()], in_flight.back());
  const Deferred work = in_flight.back();
  in_flight.pop_back();
  if (!_setjmp(scheduler))
    work.action(work.state);
}

// Lets a warp run for a random while, so that any warp may get far ahead of the others.
bool run_warp(unsigned warp) {
  bool moved = false;
  for (unsigned turns = 1u << dice() % 9; turns > 0; --turns) {
    bool any = false;
    for (unsigned index = warp * 32; index < warp * 32 + 32 && !failure; ++index)
      if (fibers[index].ready())
        resume(index), any = true;
    if (!any)
      break;
    moved = true;
  }
  return moved;
}

void run_block() {
  fibers.assign(block_size.x, {});
  warps.assign(block_size.x / 32, {});
  barriers = {};
  in_flight.clear();
  std::memset(shared_memory, 0xff, shared_bytes);
  while (!failure) {
    const unsigned first = dice() % warps.size();
    bool moved = false;
    for (unsigned i = 0; i < warps.size() && !moved; ++i)
      moved = run_warp((first + i) % warps.size());
    const auto done = [](const Fiber &fiber) { return fiber.done; };
    if (!moved && std::all_of(fibers.begin(), fibers.end(), done)) {
      failure = in_flight.empty() ? nullptr : "a block ended with copies in flight";
      return;
    }
    if (!in_flight.empty() && (!moved || dice() % 4 == 0))
      land_one();
    else if (!moved)
      failure = "deadlock";
  }
}

} // namespace

void fault(const char *message) {
  failure = message;
  _longjmp(scheduler, 1);
}

unsigned char *shared_at(unsigned address, unsigned bytes) {
  if (address < kSharedBase || address - kSharedBase + bytes > shared_bytes)
    fault("an access outside shared memory");
  return shared_memory + (address - kSharedBase);
}

void sleep_while(const unsigned char &flag, unsigned char value) {
  Fiber &self = fibers[thread.x];
  self.flag = &flag, self.asleep_at = value;
  if (flag == value && !_setjmp(self.place))
    _longjmp(scheduler, 1);
  fibers[thread.x].flag = nullptr;
}

void barrier(int id, int threads, bool wait) { barriers.at(id).join(threads, wait); }

const unsigned char *exchange(const void *value, unsigned size) {
  Warp &warp = warps[thread.x / 32];
  unsigned char *values = warp.values[warp.meeting.round % 2];
  std::memcpy(values + thread.x % 32 * 32, value, size);
  warp.meeting.join(32, true);
  return values;
}

void defer(Queue queue, Action action, const void *state, unsigned size) {
  Deferred work{action, {}};
  if (size > sizeof work.state)
    fault("too much state for deferred work");
  std::memcpy(work.state, state, size);
  queue == kAnyTime ? in_flight.push_back(work) : fibers[thread.x].queues[queue].push_back(work);
}

void commit(Queue queue) { fibers[thread.x].queues[queue].push_back({}); }

void complete(Queue queue, unsigned groups_left) {
  auto &pending = fibers[thread.x].queues[queue];
  const auto ends_group = [](const Deferred &work) { return !work.action; };
  for (long groups = std::count_if(pending.begin(), pending.end(), ends_group);
       groups > groups_left; pending.pop_front()) {
    if (ends_group(pending.front()))
      --groups;
    else
      pending.front().action(pending.front().state);
  }
}

// Returns what went wrong, or null.
extern "C" const char *simulate(void (*entry)(void **), unsigned blocks, unsigned threads,
                                unsigned dynamic_bytes, void **arguments, unsigned seed) {
  if (!blocks || threads % 32 || threads > kMostThreads || dynamic_bytes > kSharedLimit)
    return "an invalid launch";
  kernel = entry, parameters = arguments, shared_bytes = dynamic_bytes;
  grid_size.x = blocks, block_size.x = threads, failure = nullptr;
  dice.seed(seed);
  for (block.x = 0; block.x < blocks && !failure; ++block.x)
    run_block();
  return failure;
}

} // namespace machine
