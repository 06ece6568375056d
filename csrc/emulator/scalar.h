// The scalar unit: arithmetic, branches, waits and barriers.
#pragma once
#include "emulator/lanewise.h"

namespace emulator {

enum Relation : u32 { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };
template <class T> u32 relation(T a, T b) {
  return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
}

struct Condition {
  const char *name;
  u32 relations;
};
constexpr Condition kOrderings[] = {
    {"lt", kLess},    {"le", kLess | kEqual},    {"eq", kEqual},
    {"gt", kGreater}, {"ge", kGreater | kEqual}, {"lg", kLess | kGreater}};

template <class T> T scalar_at(const Wave &wave, const Instruction &in, int position) {
  return T(uniform(wave, in.operands[position], sizeof(T)));
}

// Where an instruction's sources start. Those with a 16-bit constant also read their destination.
enum Form : u32 { kFromDestination, kFromSources };

// The function takes SCC by reference, then its sources.
template <class Function, class R, class... Sources>
Handler scalar_handler(R (*)(bool &, Sources...)) {
  return [](Wave &wave, const Instruction &in) {
    [&]<int... kIndices>(Sequence<int, kIndices...>) {
      const R x = Function{}(wave.scc, scalar_at<Sources>(wave, in, in.variant + kIndices)...);
      set_scalar(wave, in.operands[0], x);
    }(__make_integer_seq<Sequence, int, sizeof...(Sources)>{});
  };
}
template <class Function> Behaviour scalar(Function function, Form form = kFromSources) {
  return {scalar_handler<Function>(+function), "", form};
}

template <class T> T nonzero(bool &scc, T x) { return scc = x != 0, x; }
inline u32 carry(bool &scc, u64 x) { return scc = x >> 32, u32(x); }
inline i32 overflow(bool &scc, i64 x) { return scc = x != i32(x), i32(x); }

template <class T, class Right = T> void scalar_compare(Wave &wave, const Instruction &in) {
  wave.scc = relation<T>(scalar_at<T>(wave, in, 0), scalar_at<Right>(wave, in, 1)) & in.variant;
}

template <class Logic> void add_logic(Table &table, const char *name, Logic) {
  table.add(scalar([](bool &c, u32 a, u32 b) { return nonzero(c, u32(Logic{}(a, b))); }), "s_",
            name, "_b32");
  table.add(scalar([](bool &c, u64 a, u64 b) { return nonzero(c, Logic{}(a, b)); }), "s_", name,
            "_b64");
  const Handler save_exec = [](Wave &wave, const Instruction &in) {
    const u64 before = wave.exec();
    wave.set_pair(kExec, nonzero(wave.scc, Logic{}(scalar_at<u64>(wave, in, 1), before)));
    set_scalar(wave, in.operands[0], before);
  };
  table.add({save_exec}, "s_", name, "_saveexec_b64");
}

template <class U, class I> void add_bit_operations(Table &t, const char *bits) {
  constexpr u32 kTop = 8 * sizeof(U) - 1;
  t.add(scalar([](bool &, U a) { return a; }), "s_mov_b", bits);
  t.add(scalar([](bool &c, U a, U b) { return c ? a : b; }), "s_cselect_b", bits);
  t.add(scalar([](bool &c, U a) { return nonzero<U>(c, ~a); }), "s_not_b", bits);
  t.add(scalar([](bool &c, U a, u32 n) { return nonzero(c, a << (n & kTop)); }), "s_lshl_b", bits);
  t.add(scalar([](bool &c, U a, u32 n) { return nonzero(c, a >> (n & kTop)); }), "s_lshr_b", bits);
  t.add(scalar([](bool &c, I a, u32 n) { return nonzero(c, a >> (n & kTop)); }), "s_ashr_i", bits);
  t.add(
      scalar([](bool &c, U a, u32 f) { return nonzero(c, bit_field(a, f & kTop, f >> 16 & 127)); }),
      "s_bfe_u", bits);
  t.add(
      scalar([](bool &c, I a, u32 f) { return nonzero(c, bit_field(a, f & kTop, f >> 16 & 127)); }),
      "s_bfe_i", bits);
  t.add(scalar([](bool &, u32 n, u32 at) { return ((U(1) << (n & kTop)) - 1) << (at & kTop); }),
        "s_bfm_b", bits);
  t.add(scalar([](bool &, U a) { return U(__builtin_bitreverse64(a) >> (63 - kTop)); }), "s_brev_b",
        bits);
  t.add(scalar([](bool &c, U a) { return nonzero(c, __builtin_popcountg(a)); }), "s_bcnt1_i32_b",
        bits);
  t.add(scalar([](bool &, U a) { return __builtin_ctzg(a, -1); }), "s_ff1_i32_b", bits);
  t.add(scalar([](bool &, U a) { return __builtin_clzg(a, -1); }), "s_flbit_i32_b", bits);
  t.add(scalar([](bool &, U a, u32 n) { return a & ~(U(1) << (n & kTop)); }, kFromDestination),
        "s_bitset0_b", bits);
  t.add(scalar([](bool &, U a, u32 n) { return a | U(1) << (n & kTop); }, kFromDestination),
        "s_bitset1_b", bits);
  const Handler test_bit = [](Wave &wave, const Instruction &in) {
    wave.scc =
        (scalar_at<U>(wave, in, 0) >> (scalar_at<u32>(wave, in, 1) & kTop) & 1) == in.variant;
  };
  t.add({test_bit, "", 0}, "s_bitcmp0_b", bits);
  t.add({test_bit, "", 1}, "s_bitcmp1_b", bits);
}

inline void add_scalar_arithmetic(Table &t) {
  add_bit_operations<u32, i32>(t, "32");
  add_bit_operations<u64, i64>(t, "64");
  add_logic(t, "and", [](u64 a, u64 b) { return a & b; });
  add_logic(t, "or", [](u64 a, u64 b) { return a | b; });
  add_logic(t, "xor", [](u64 a, u64 b) { return a ^ b; });
  add_logic(t, "andn2", [](u64 a, u64 b) { return a & ~b; });
  add_logic(t, "orn2", [](u64 a, u64 b) { return a | ~b; });
  add_logic(t, "nand", [](u64 a, u64 b) { return ~(a & b); });
  add_logic(t, "nor", [](u64 a, u64 b) { return ~(a | b); });
  add_logic(t, "xnor", [](u64 a, u64 b) { return ~(a ^ b); });
  t.add(scalar([](bool &, i16 a) { return i32(a); }), "s_movk_i32");
  t.add(scalar([](bool &, i16 a) { return i32(a); }), "s_sext_i32_i16");
  t.add(scalar([](bool &, i8 a) { return i32(a); }), "s_sext_i32_i8");
  t.add(scalar([](bool &c, u32 a, u32 b) { return carry(c, u64(a) + b); }), "s_add_u32");
  t.add(scalar([](bool &c, u32 a, u32 b) { return carry(c, u64(a) - b); }), "s_sub_u32");
  t.add(scalar([](bool &c, u32 a, u32 b) { return carry(c, u64(a) + b + c); }), "s_addc_u32");
  t.add(scalar([](bool &c, u32 a, u32 b) { return carry(c, u64(a) - b - c); }), "s_subb_u32");
  t.add(scalar([](bool &c, u32 a, u32 b) { return carry(c, u64(a) * 2 + b); }), "s_lshl1_add_u32");
  t.add(scalar([](bool &c, u32 a, u32 b) { return carry(c, u64(a) * 4 + b); }), "s_lshl2_add_u32");
  t.add(scalar([](bool &c, u32 a, u32 b) { return carry(c, u64(a) * 8 + b); }), "s_lshl3_add_u32");
  t.add(scalar([](bool &c, u32 a, u32 b) { return carry(c, u64(a) * 16 + b); }), "s_lshl4_add_u32");
  t.add(scalar([](bool &c, i32 a, i32 b) { return overflow(c, i64(a) + b); }), "s_add_i32");
  t.add(scalar([](bool &c, i32 a, i32 b) { return overflow(c, i64(a) - b); }), "s_sub_i32");
  t.add(scalar([](bool &c, i32 a, i16 b) { return overflow(c, i64(a) + b); }, kFromDestination),
        "s_addk_i32");
  t.add(scalar([](bool &, u32 a, i16 b) { return a * b; }, kFromDestination), "s_mulk_i32");
  t.add(scalar([](bool &, u32 a, u32 b) { return a * b; }), "s_mul_i32");
  t.add(scalar([](bool &, u32 a, u32 b) { return u64(a) * b >> 32; }), "s_mul_hi_u32");
  t.add(scalar([](bool &, i32 a, i32 b) { return i64(a) * b >> 32; }), "s_mul_hi_i32");
  t.add(scalar([](bool &c, i32 a, i32 b) { return (c = a < b) ? a : b; }), "s_min_i32");
  t.add(scalar([](bool &c, u32 a, u32 b) { return (c = a < b) ? a : b; }), "s_min_u32");
  t.add(scalar([](bool &c, i32 a, i32 b) { return (c = a > b) ? a : b; }), "s_max_i32");
  t.add(scalar([](bool &c, u32 a, u32 b) { return (c = a > b) ? a : b; }), "s_max_u32");
  t.add(scalar([](bool &c, i32 a) { return nonzero(c, a < 0 ? -a : a); }), "s_abs_i32");
  t.add(scalar([](bool &c, i32 a, i32 b) { return nonzero(c, a - b < 0 ? b - a : a - b); }),
        "s_absdiff_i32");
  t.add(scalar([](bool &, i32 a) { return __builtin_clzg(u32(a ^ a >> 31), -1); }), "s_flbit_i32");
  t.add(scalar([](bool &, u16 a, u32 b) { return a | b << 16; }), "s_pack_ll_b32_b16");
  t.add(scalar([](bool &, u16 a, u32 b) { return a | (b & ~0xffffu); }), "s_pack_lh_b32_b16");
  t.add(scalar([](bool &, u32 a, u32 b) { return a >> 16 | (b & ~0xffffu); }), "s_pack_hh_b32_b16");
  for (const auto [name, relations] : kOrderings) {
    t.add({scalar_compare<i32>, "", relations}, "s_cmp_", name, "_i32");
    t.add({scalar_compare<u32>, "", relations}, "s_cmp_", name, "_u32");
    t.add({scalar_compare<u64>, "", relations}, "s_cmp_", name, "_u64");
    t.add({scalar_compare<i32, i16>, "", relations}, "s_cmpk_", name, "_i32");
    t.add({scalar_compare<u32, u16>, "", relations}, "s_cmpk_", name, "_u32");
  }
}

// Retires no more than the chip promises: scalar loads return in any order, so only 0 covers them.
inline void wait(Wave &wave, const Instruction &in) {
  const auto leave = [&](Queue queue, i32 count) {
    if (count >= 0 && wave.issued[queue] - wave.retired[queue] > u32(count))
      wave.retired[queue] = wave.issued[queue] - count;
  };
  leave(kVectorMemory, in.vmcnt);
  leave(kLds, in.lgkmcnt);
  if (in.lgkmcnt == 0)
    leave(kScalarMemory, 0);
}

template <class Taken> Behaviour branch(Taken) {
  return {[](Wave &wave, const Instruction &in) {
    if (Taken{}(wave))
      wave.next = u32(uniform(wave, in.operands[0]));
  }};
}

// The program counter counts instructions, not bytes.
inline void add_control(Table &t) {
  t.add(branch([](Wave &) { return true; }), "s_branch");
  t.add(branch([](Wave &) { return true; }), "s_setpc_b64");
  t.add(branch([](Wave &wave) { return !wave.scc; }), "s_cbranch_scc0");
  t.add(branch([](Wave &wave) { return wave.scc; }), "s_cbranch_scc1");
  t.add(branch([](Wave &wave) { return wave.pair(kVcc) == 0; }), "s_cbranch_vccz");
  t.add(branch([](Wave &wave) { return wave.pair(kVcc) != 0; }), "s_cbranch_vccnz");
  t.add(branch([](Wave &wave) { return wave.exec() == 0; }), "s_cbranch_execz");
  t.add(branch([](Wave &wave) { return wave.exec() != 0; }), "s_cbranch_execnz");
  t.add({[](Wave &wave, const Instruction &in) { set_scalar(wave, in.operands[0], wave.next); }},
        "s_getpc_b64");
  t.add({wait, "counts"}, "s_waitcnt");
  t.add({[](Wave &wave, const Instruction &) { wave.state = Wave::kAtBarrier; }}, "s_barrier");
  t.add({[](Wave &wave, const Instruction &) { wave.state = Wave::kEnded; }}, "s_endpgm");
  t.add({[](Wave &wave, const Instruction &) { wave.fault("the kernel trapped"); }}, "s_trap");
  constexpr const char *kTimingOnly[] = {"s_nop", "s_setprio", "s_sleep", "v_nop"};
  for (const char *name : kTimingOnly)
    t.add({[](Wave &, const Instruction &) {}}, name);
}

} // namespace emulator
