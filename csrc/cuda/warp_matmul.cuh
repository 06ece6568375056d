// The matmul that one warp does by itself, on registers.
#pragma once
#include "cuda/formats.cuh"

namespace attnkit {

// Adds a (16 x 16) b (16 x 8) to two of the thread's slots of a tile. Turing does it in halves.
template <class Element, class Tile>
DEVICE void warp_matmul(Tile &d, int slot0, int slot1, const u32 (&a)[4], u32 b0, u32 b1) {
#define ATTNKIT_MMA(type)                                                                          \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                      \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
               : "+f"(d.at(0, slot0)), "+f"(d.at(0, slot1)), "+f"(d.at(1, slot0)),                 \
                 "+f"(d.at(1, slot1))                                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (!Chip::kDeepMatmul) {
    static_assert(kSame<Element, Float16>);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                   "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                   : "+f"(d.at(0, slot0)), "+f"(d.at(0, slot1)), "+f"(d.at(1, slot0)),
                     "+f"(d.at(1, slot1))
                   : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(i ? b1 : b0));
  } else if constexpr (kSame<Element, Float16>)
    ATTNKIT_MMA("f16");
  else
    ATTNKIT_MMA("bf16");
#undef ATTNKIT_MMA
}

} // namespace attnkit
