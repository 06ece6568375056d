// Vector instructions on pairs of values, and those that mix float16 with float32.
#pragma once
#include "emulator/floating.h"

namespace emulator {

// What source `source` gives to the low or the high half of the result.
template <class T>
[[gnu::noinline]] Lanes<T> read_half(const Wave &wave, const Instruction &in, int source,
                                     int high) {
  const Operand &operand = in.operands[1 + source];
  const int part = (high ? in.op_sel_hi : in.op_sel) >> source & 1;
  Lanes<u32> bits = dwords(wave, operand, kBytes<T> == 4 ? part : 0, kSame<T, Half> ? 2 : 4);
  if (kBytes<T> == 2 && part)
    for (u32 &x : bits.at)
      x >>= 16;
  return interpret<T>(bits, false, (high ? in.neg_hi : in.neg_lo) >> source & 1);
}

template <class T>
[[gnu::noinline]] void write_halves(Wave &wave, const Instruction &in, Lanes<T> (&halves)[2]) {
  Lanes<u32> bits[2];
  for (int half = 0; half < 2; ++half) {
    apply_output_modifiers(in, halves[half]);
    for (int lane = 0; lane < kLanes; ++lane)
      bits[half][lane] = bits_of(halves[half][lane]);
  }
  for (int lane = 0; lane < kLanes && kBytes<T> == 2; ++lane)
    bits[0][lane] |= bits[1][lane] << 16;
  for (int dword = 0; dword < kBytes<T> / 2; ++dword)
    set_dwords(wave, in.operands[0].index + dword, bits[dword], wave.exec());
}

template <class T>
void write_halves(Wave &wave, const Instruction &in, Lanes<Exact<T>> (&exact)[2]) {
  Lanes<T> halves[2] = {fit(in, exact[0]), fit(in, exact[1])};
  write_halves(wave, in, halves);
}

template <class Function> Behaviour packed(Function) {
  using Op = Operation<Function>;
  const Handler run = [](Wave &wave, const Instruction &in) {
    Lanes<typename Op::Result> halves[2];
#pragma nounroll
    for (int high = 0; high < 2; ++high)
      halves[high] = Op::evaluate([&]<class T>(int i) { return read_half<T>(wave, in, i, high); });
    write_halves(wave, in, halves);
  };
  return {run, kClamps<typename Op::Result> ? "op_sel packed clamp" : "op_sel packed"};
}

inline void move_pair(Wave &wave, const Instruction &in) {
  Lanes<u32> halves[2] = {read_half<u32>(wave, in, 0, 0), read_half<u32>(wave, in, 1, 0)};
  write_halves(wave, in, halves);
}

// Here op_sel_hi says that a source is a float16, and op_sel in which half. A float16 result goes
// to the half that the variant names.
template <class Result> void mixed_fma(Wave &wave, const Instruction &in) {
  Lanes<double> sources[3];
  for (int i = 0; i < 3; ++i) {
    const auto widen = [&](const auto &lanes) {
      for (int lane = 0; lane < kLanes; ++lane)
        sources[i][lane] = lanes[lane];
    };
    if (in.op_sel_hi >= 0 && in.op_sel_hi >> i & 1)
      widen(read<Half>(wave, in, i));
    else
      widen(read<float>(wave, in, i));
  }
  Lanes<Result> result;
  for (int i = 0; i < kLanes; ++i)
    result[i] = fused(float(sources[0][i]), float(sources[1][i]), float(sources[2][i]));
  apply_output_modifiers(in, result);
  Lanes<u32> bits;
  for (int lane = 0; lane < kLanes; ++lane)
    bits[lane] = bits_of(result[lane]);
  store(wave, in, bits, Select(in.variant), kPreserve);
}

template <class Element> void add_dot(Table &t, const char *type) {
  const Behaviour dot = lanewise([](u32 a, u32 b, float c) {
    const double low = double(Element::decode(a)) * Element::decode(b);
    return float(low + double(Element::decode(a >> 16)) * Element::decode(b >> 16) + c);
  });
  t.add(dot, "v_dot2_f32_", type);
  t.add(dot, "v_dot2c_f32_", type);
}

inline void add_packed(Table &t) {
  t.add(packed([](float a, float b) { return a + b; }), "v_pk_add_f32");
  t.add(packed([](float a, float b) { return a * b; }), "v_pk_mul_f32");
  t.add(packed([](float a, float b, float c) { return fused(a, b, c); }), "v_pk_fma_f32");
  t.add({move_pair, "op_sel packed"}, "v_pk_mov_b32");
  t.add(packed([](Half a, Half b) -> Half { return a + b; }), "v_pk_add_f16");
  t.add(packed([](Half a, Half b) -> Half { return a * b; }), "v_pk_mul_f16");
  t.add(packed([](Half a, Half b, Half c) -> Half { return fused(a, b, c); }), "v_pk_fma_f16");
  t.add(packed([](Half a, Half b) { return min_number(a, b); }), "v_pk_min_f16");
  t.add(packed([](Half a, Half b) { return max_number(a, b); }), "v_pk_max_f16");
  t.add(packed([](u16 a, u16 b) { return Exact<u16>{a + b}; }), "v_pk_add_u16");
  t.add(packed([](i16 a, i16 b) { return Exact<i16>{a + b}; }), "v_pk_add_i16");
  t.add(packed([](u16 a, u16 b) { return Exact<u16>{a - b}; }), "v_pk_sub_u16");
  t.add(packed([](i16 a, i16 b) { return Exact<i16>{a - b}; }), "v_pk_sub_i16");
  t.add(packed([](u16 a, u16 b) { return u16(u32(a) * b); }), "v_pk_mul_lo_u16");
  t.add(packed([](u16 a, u16 b, u16 c) { return u16(u32(a) * b + c); }), "v_pk_mad_u16");
  t.add(packed([](u16 n, u16 a) { return u16(a << (n & 15)); }), "v_pk_lshlrev_b16");
  t.add(packed([](u16 n, u16 a) { return u16(a >> (n & 15)); }), "v_pk_lshrrev_b16");
  t.add(packed([](u16 n, i16 a) { return i16(a >> (n & 15)); }), "v_pk_ashrrev_i16");
  t.add(packed([](u16 a, u16 b) { return lesser(a, b); }), "v_pk_min_u16");
  t.add(packed([](u16 a, u16 b) { return greater(a, b); }), "v_pk_max_u16");
  t.add(packed([](i16 a, i16 b) { return lesser(a, b); }), "v_pk_min_i16");
  t.add(packed([](i16 a, i16 b) { return greater(a, b); }), "v_pk_max_i16");
  t.add({mixed_fma<float>, "op_sel mixed clamp", kDword}, "v_fma_mix_f32");
  t.add({mixed_fma<Half>, "op_sel mixed clamp", kWord0}, "v_fma_mixlo_f16");
  t.add({mixed_fma<Half>, "op_sel mixed clamp", kWord0 + 1}, "v_fma_mixhi_f16");
  add_dot<F16>(t, "f16");
  add_dot<Bf16>(t, "bf16");
}

} // namespace emulator
