// The instructions that only Hopper has, one wrapper each.
#pragma once
#include "cuda/instructions.cuh"

namespace attnkit {

// True in exactly one lane of a converged warp, and always the same one.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Makes ordinary writes to shared memory visible to the tensor cores and the copy engine.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <int kCount> DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount> DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }
  DEVICE void wait(u32 parity) {
    asm volatile("{.reg .pred done;\n"
                 "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra retry;}" ::"r"(shared_address(this)),
                 "r"(parity)
                 : "memory");
  }
};

// A CUtensorMap over (channel, row, head, batch).
struct alignas(64) TensorMap {
  u64 opaque[16];

  DEVICE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
  DEVICE void load(void *destination, Barrier &done, int channel, int row, int head,
                   int batch) const {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(destination)),
                 "l"(this), "r"(shared_address(&done)), "r"(channel), "r"(row), "r"(head),
                 "r"(batch)
                 : "memory");
  }
  DEVICE void store(const void *source, int channel, int row, int head, int batch) const {
    asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group "
                 "[%0, {%2, %3, %4, %5}], [%1];" ::"l"(this),
                 "r"(shared_address(source)), "r"(channel), "r"(row), "r"(head), "r"(batch)
                 : "memory");
  }
};
DEVICE void commit_bulk_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

DEVICE void bulk_load(void *destination, const void *source, int bytes, Barrier &done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
               "[%0], [%1], %2, [%3];" ::"r"(shared_address(destination)),
               "l"(source), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}

// Adds floats in shared memory to global memory, atomically and in the background.
DEVICE void bulk_add(void *destination, const void *source, int bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   destination),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}
DEVICE void wait_until_bulk_sources_are_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

DEVICE void atomic_add(float4 *destination, float4 x) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(destination), "f"(x.x),
               "f"(x.y), "f"(x.z), "f"(x.w)
               : "memory");
}

DEVICE void store_matrices(u32 address, const u32 (&x)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3])
               : "memory");
}

// `wgmma` names every accumulator register, so backends/cuda/wgmma.py writes one for each width.
template <class Element, int kColumns> struct Wgmma;

DEVICE void begin_matmuls() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_matmuls() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending> DEVICE void wait_for_matmuls() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

} // namespace attnkit
