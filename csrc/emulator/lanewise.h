// Turns a function of one lane's values into an instruction. Its signature gives the operands'
// types.
#pragma once
#include "emulator/operands.h"

namespace emulator {

// An exact integer result, which wraps, or saturates under the clamp modifier.
template <class T> struct Exact {
  i64 value;
};

// A result with a bit for a second, scalar destination, such as a carry.
template <class T> struct Flagged {
  T value;
  bool flag;
};

template <class T> constexpr int kResults = 1;
template <class T> constexpr int kResults<Flagged<T>> = 2;
template <class T> constexpr bool kClamps = kIsFloat<T>;
template <class T> constexpr bool kClamps<Exact<T>> = true;

template <class T> Lanes<T> fit(const Instruction &in, const Lanes<Exact<T>> &exact) {
  constexpr bool kSigned = T(-1) < 0;
  constexpr i64 kEnd = 1ll << (8 * sizeof(T) - kSigned);
  Lanes<T> lanes;
  for (int lane = 0; lane < kLanes; ++lane) {
    const i64 x = exact[lane].value;
    lanes[lane] = T(in.clamp ? clamp<i64>(x, kSigned ? -kEnd : 0, kEnd - 1) : x);
  }
  return lanes;
}

template <class T>
[[gnu::noinline]] void write(Wave &wave, const Instruction &in, Lanes<Exact<T>> &exact) {
  Lanes<T> lanes = fit(in, exact);
  write(wave, in, lanes);
}

template <class T>
[[gnu::noinline]] void write(Wave &wave, const Instruction &in, Lanes<Flagged<T>> &flagged) {
  Lanes<T> lanes;
  u64 flags = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes[lane] = flagged[lane].value;
    flags |= u64(flagged[lane].flag) << lane;
  }
  write(wave, in, lanes);
  set_scalar(wave, in.operands[1], flags & written_lanes(wave, in));
}

template <class T, T... kIndices> struct Sequence {};

template <class Function, class Signature = decltype(+Function{})> struct Operation;
template <class Function, class R, class... Sources> struct Operation<Function, R (*)(Sources...)> {
  using Result = R;
  static constexpr bool kHasHalves = (kBytes<R> == 2) || ((kBytes<Sources> == 2) || ...);

  // Calls `fetch.operator()<T>(i)` for each source, and the function for each lane.
  template <class Fetch> static Lanes<R> evaluate(Fetch fetch) {
    return [&]<int... kIndices>(Sequence<int, kIndices...>) {
      return map(fetch.template operator()<Sources>(kIndices)...);
    }(__make_integer_seq<Sequence, int, sizeof...(Sources)>{});
  }

  static void run(Wave &wave, const Instruction &in) {
    auto result = evaluate([&]<class T>(int i) { return read<T>(wave, in, i, kResults<R>); });
    write(wave, in, result);
  }

private:
  static Lanes<R> map(const Lanes<Sources> &...sources) {
    Lanes<R> result;
#pragma clang loop unroll(disable) interleave(disable) // keeps the one-time build short
    for (int lane = 0; lane < kLanes; ++lane)
      result[lane] = Function{}(sources[lane]...);
    return result;
  }
};

template <class Function> Behaviour lanewise(Function, u32 variant = 0) {
  using Op = Operation<Function>;
  using Result = typename Op::Result;
  constexpr const char *kModifiers[2][3] = {
      {"sdwa dpp", "sdwa dpp clamp", "sdwa dpp clamp omod"},
      {"sdwa dpp op_sel", "sdwa dpp op_sel clamp", "sdwa dpp op_sel clamp omod"}};
  return {Op::run, kModifiers[Op::kHasHalves][kClamps<Result> + kIsFloat<Result>], variant};
}

} // namespace emulator
