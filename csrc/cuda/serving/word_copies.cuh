// `start_copy` for rows that are aligned to 4 bytes only, as those with a scale after each key are.
#pragma once
#include "cuda/instructions.cuh"

namespace attnkit {

DEVICE void start_copy_by_words(u32 destination, const void *source, bool present) {
  const u32 *words = static_cast<const u32 *>(source);
  if constexpr (Chip::kAsyncCopies) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(destination + 4 * i),
                   "l"(words + i), "r"(present ? 4 : 0)
                   : "memory");
  } else {
    store_shared(destination, present ? uint4{words[0], words[1], words[2], words[3]} : uint4{});
  }
}

} // namespace attnkit
