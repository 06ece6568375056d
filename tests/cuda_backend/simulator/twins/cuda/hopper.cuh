// csrc/cuda/hopper.cuh for the CPU, after the PTX manual. A matmul reads shared memory only when it
// is waited for, and a copy spoils its destination when it starts, so that early use shows.
#pragma once
#include "cuda/instructions.cuh"

namespace attnkit {

inline bool elect_one() { return __syncwarp(), lane_index() == 0; }

inline u32 swizzled(u32 address) { return address ^ (address >> 7 & 7) << 4; }

inline void fence_async_proxy() {}
template <int> void grow_registers() {}
template <int> void shrink_registers() {}
struct alignas(8) Barrier {
  u8 phase;
  u32 arrivals : 12, missing : 12;
  int bytes;

  void init(int count) { *this = {0, u32(count), u32(count), 0}; }
  void arrive() { arrive_expecting(0); }
  void arrive_expecting(int more) {
    if (!missing)
      machine::fault("too many arrivals at a barrier");
    --missing;
    receive(-more);
  }
  void receive(int landed) {
    bytes -= landed;
    if (!missing && !bytes)
      phase ^= 1, missing = arrivals;
  }
  void wait(u32 parity) { machine::sleep_while(phase, parity), __syncwarp(); }
};

// simulator/__init__.py fills this in. Axes run from batch to channel.
struct alignas(64) TensorMap {
  u8 *data;
  i64 element_bytes, box_rows, shape[4], strides[4];

  void prefetch() const {}
  void load(void *destination, Barrier &done, int channel, int row, int head, int batch) const {
    const u32 start = box_start(destination), bytes = box_rows * 128;
    __builtin_memset(machine::shared_at(start, bytes), 0xff, bytes);
    machine::defer(machine::kAnyTime, [=, *this, &done] {
      for_each_byte(start, channel, row, head, batch,
                    [](u8 &shared, u8 *global) { shared = global ? *global : 0; });
      done.receive(bytes);
    });
  }
  void store(const void *source, int channel, int row, int head, int batch) const {
    machine::defer(machine::kBulkStores, [=, *this, start = box_start(source)] {
      for_each_byte(start, channel, row, head, batch, [](u8 &shared, u8 *global) {
        if (global)
          *global = shared;
      });
    });
  }

private:
  static u32 box_start(const void *box) {
    if (shared_address(box) % 1024)
      machine::fault("a swizzled box that is not aligned");
    return shared_address(box);
  }
  // Calls `visit(shared, global)`, where `global` is null outside the tensor.
  template <class Visit>
  void for_each_byte(u32 start, int channel, int row, int head, int batch, Visit visit) const {
    for (u32 byte = 0; byte < box_rows * 128; byte += element_bytes) {
      const i64 at[4] = {batch, head, row + i64(byte / 128), channel + byte % 128 / element_bytes};
      bool inside = true;
      i64 index = 0;
      for (int axis = 0; axis < 4; ++axis)
        inside &= at[axis] >= 0 && at[axis] < shape[axis], index += at[axis] * strides[axis];
      u8 *element = machine::shared_memory + swizzled(start + byte) - machine::kSharedBase;
      for (int i = 0; i < element_bytes; ++i)
        visit(element[i], inside ? data + index * element_bytes + i : nullptr);
    }
  }
};
inline void commit_bulk_stores() { machine::commit(machine::kBulkStores); }

inline void check_bulk(const void *a, const void *b, int bytes) {
  if ((u64(a) | u64(b) | bytes) % 16)
    machine::fault("a bulk copy that is not aligned");
}

inline void bulk_load(void *destination, const void *source, int bytes, Barrier &done) {
  check_bulk(destination, source, bytes);
  __builtin_memset(destination, 0xff, bytes);
  machine::defer(machine::kAnyTime, [=, &done] {
    __builtin_memcpy(destination, source, bytes);
    done.receive(bytes);
  });
}

inline void bulk_add(void *destination, const void *source, int bytes) {
  check_bulk(destination, source, bytes);
  machine::defer(machine::kBulkStores, [=] {
    for (int i = 0; i < bytes / 4; ++i)
      static_cast<float *>(destination)[i] += static_cast<const float *>(source)[i];
  });
}
inline void wait_until_bulk_sources_are_read() { machine::complete(machine::kBulkStores, 0); }

inline void atomic_add(float4 *sum, float4 x) {
  *sum = {sum->x + x.x, sum->y + x.y, sum->z + x.z, sum->w + x.w};
}

inline void store_matrices(u32 address, const u32 (&x)[4]) {
  const auto rows = machine::all_lanes(address);
  for (int i = 0; i < 4; ++i)
    matrix_word(rows, i) = x[i];
}

// The 32 summed bytes of one row of A or column of B.
struct Terms {
  u16 at[16];
};

template <class Element> float add_products(Element, const Terms &a, const Terms &b, float before) {
  float sum = 0.0f;
  for (int k = 0; k < 16; ++k)
    sum += Element::widen(a.at[k]) * Element::widen(b.at[k]);
  return before + sum;
}
// The 8-bit tensor cores cut every term off 13 bits below the top bit of the largest.
template <bool kE5m2>
float add_products(Float8<kE5m2> format, const Terms &a, const Terms &b, float before) {
  float terms[33] = {before}, largest = fabsf(before), sum = 0.0f;
  for (int k = 0; k < 32; ++k) {
    const int shift = k % 2 * 8;
    terms[k + 1] = format.value(a.at[k / 2] >> shift) * format.value(b.at[k / 2] >> shift);
    largest = fmaxf(largest, fabsf(terms[k + 1]));
  }
  const float last_bit = __uint_as_float(__float_as_uint(largest) & 0x7f800000) * 0x1p-13f;
  for (const float term : terms)
    sum += last_bit > 0 ? __builtin_truncf(term / last_bit) * last_bit : term;
  return sum;
}

inline Terms read_line(u64 descriptor, bool transposed, u32 index) {
  const u32 start = descriptor % 0x4000 * 16, leading = (descriptor >> 16) % 0x4000 * 16;
  const u32 stride = (descriptor >> 32) % 0x4000 * 16;
  if (descriptor >> 62 != 1)
    machine::fault("only the 128-byte swizzle is simulated");
  const auto address = [&](u32 k) {
    return swizzled(transposed ? start + index / 64 * leading + index % 64 * 2 + k / 8 * stride +
                                     k % 8 * 128
                               : start + index / 8 * stride + index % 8 * 128 + k * 2);
  };
  const u8 *base = machine::shared_at(address(15), 2) - address(15);
  Terms line;
  for (u32 k = 0; k < 16; ++k)
    line.at[k] = *reinterpret_cast<const u16 *>(base + address(k));
  return line;
}

template <class Element, int kColumns> struct Wgmma {
  template <bool kTransposeA, bool kTransposeB>
  static void run(float (&d)[kColumns / 2], u64 a, u64 b, bool add) {
    const u32 row = threadIdx.x % 128 / 32 * 16 + lane_index() / 4;
    machine::defer(machine::kMatmuls, [=, &d] {
      const Terms rows[2] = {read_line(a, kTransposeA, row), read_line(a, kTransposeA, row + 8)};
      multiply(d, rows, b, kTransposeB, add);
    });
  }

  template <bool kTransposeB>
  static void run(float (&d)[kColumns / 2], const u32 (&a)[4], u64 b, bool add) {
    const uint4 issued{a[0], a[1], a[2], a[3]};
    const auto lanes = machine::all_lanes(issued);
    Terms rows[2];
    for (int k = 0; k < 16; ++k) {
      const uint4 words = lanes[lane_index() / 4 * 4 + k % 8 / 2];
      rows[0].at[k] = (k < 8 ? words.x : words.z) >> k % 2 * 16;
      rows[1].at[k] = (k < 8 ? words.y : words.w) >> k % 2 * 16;
    }
    machine::defer(machine::kMatmuls, [=, &d, &a] {
      if (__builtin_memcmp(a, &issued, sizeof issued))
        machine::fault("a matmul's registers changed while it ran");
      multiply(d, rows, b, kTransposeB, add);
    });
  }

private:
  static void multiply(float *d, const Terms (&rows)[2], u64 b, bool transposed, bool add) {
    for (int slot = 0; slot < kColumns / 4; ++slot) {
      const u32 index = slot / 2 * 8 + threadIdx.x % 4 * 2 + slot % 2;
      const Terms column = read_line(b, transposed, index);
      for (int half = 0; half < 2; ++half) {
        float &result = d[slot / 2 * 4 + half * 2 + slot % 2];
        result = add_products(Element{}, rows[half], column, add ? result : 0.0f);
      }
    }
  }
};

inline void begin_matmuls() {}
inline void commit_matmuls() { machine::commit(machine::kMatmuls); }
template <int kPending> void wait_for_matmuls() {
  machine::complete(machine::kMatmuls, kPending);
  __syncwarp();
}

} // namespace attnkit
