// csrc/cuda/serving/word_copies.cuh for the CPU.
#pragma once
#include "cuda/instructions.cuh"

namespace attnkit {

inline void start_copy_by_words(u32 destination, const void *source, bool present) {
  const auto word = [&](int i) {
    return present ? __ldg(static_cast<const u32 *>(source) + i) : 0;
  };
  const uint4 aligned{word(0), word(1), word(2), word(3)};
  start_copy(destination, &aligned, true);
}

} // namespace attnkit
