// A block of CUDA threads as fibers. Warps run in a seeded random order, copies land at a random
// later time, and a block in which nothing can move is reported.
#pragma once

namespace machine {

using Action = void (*)(const void *);

struct Index {
  unsigned x;
};
extern Index thread, block, block_size, grid_size;

constexpr unsigned kSharedBase = 1024, kSharedLimit = 227 * 1024;
extern unsigned char shared_memory[kSharedLimit];

// Ends the launch with an error.
[[noreturn]] void fault(const char *message);

// Checks the range against the launch's dynamic shared memory.
unsigned char *shared_at(unsigned address, unsigned bytes);

void sleep_while(const unsigned char &flag, unsigned char value);
void barrier(int id, int threads, bool wait);

// Every lane's `size` bytes, 32 bytes apart. Valid until the warp's next exchange but one.
const unsigned char *exchange(const void *value, unsigned size);

// Work in flight: on its own, or in the thread's numbered queue until a wait asks for it.
enum Queue { kAnyTime = -1, kMatmuls, kBulkStores, kCopies, kQueues };
void defer(Queue queue, Action action, const void *state, unsigned size);
void commit(Queue queue);
void complete(Queue queue, unsigned groups_left);

template <class Function> void defer(Queue queue, Function function) {
  defer(
      queue, [](const void *state) { (*static_cast<const Function *>(state))(); }, &function,
      sizeof function);
}

template <class T> struct Lanes {
  const unsigned char *bytes;
  T operator[](unsigned lane) const {
    T value;
    __builtin_memcpy(&value, bytes + lane % 32 * 32, sizeof value);
    return value;
  }
};
template <class T> Lanes<T> all_lanes(const T &value) {
  static_assert(sizeof value <= 32);
  return {exchange(&value, sizeof value)};
}

} // namespace machine
