// The ways in which a cache stores its keys. `start` begins to copy one step's keys and values into
// a stage. With kWidens, `widen` must follow once the thread's copies are done.
#pragma once
#include "cuda/serving/gather.cuh"
#include "cuda/serving/key_places.cuh"

namespace attnkit {

// Two 8-bit elements make one of a tile's columns.
using Held = Config::Held;
using KeyTile = SharedTile<Config::kKeys, Config::kHeadWidth * kBytesOf<Held> / 2>;
using ValueTile = SharedTile<Config::kKeys, Config::kValueWidth * kBytesOf<Held> / 2>;

// Stands in for a key whose page number is bad, so that the rows that see it come out as NaN.
struct alignas(16) NanKey {
  u8 bytes[2 * Config::kHeadDim];

  constexpr NanKey() : bytes() {
    for (u8 &byte : bytes)
      byte = 0xff;
  }
};
__device__ const NanKey nan_key;

// 16-bit floats, or 8-bit ones whose scales are the same for all of a sequence's keys.
class PlainStorage {
  using Keys = Gather<Config::Page, Held, Config::kHeadDim, KeyTile>;
  using Values = Gather<Config::Page, Held, Config::kValueDim, ValueTile>;

public:
  static constexpr bool kWidens = Keys::kWidens;

  DEVICE void start(KeyTile &k, ValueTile &v, const Sources &from, const KeyPlace &key, int head) {
    Keys::start(k, key_source(from, key, head), key.present);
    Values::start(v, from.v.at(key.page, key.offset, head), key.read);
  }
  DEVICE void widen(KeyTile &k, ValueTile &v) const { Keys::widen(k), Values::widen(v); }

  // In place of those two, this widens the bytes on their way through registers, which halves the
  // traffic in shared memory. The first loads start before `wait_for_room()`.
  template <class Wait>
  DEVICE static void widen_in_passing(KeyTile &k, ValueTile &v, const Sources &from,
                                      const KeyPlace &key, int head, Wait wait_for_room) {
    constexpr int kPasses = Keys::kPasses, kUnitsInFlight = 8;
    constexpr int kAhead =
        lesser(kUnitsInFlight / greater(Keys::kUnits, Values::kUnits), 2 * kPasses);
    const Keys::Rows keys(key_source(from, key, head), key.present);
    const Values::Rows values(from.v.at(key.page, key.offset, head), key.read);
    Keys::Units k_units[kPasses];
    Values::Units v_units[kPasses];
    const auto fetch = [&](int turn) {
      if (turn < kPasses)
        k_units[turn] = keys.fetch(k, turn);
      else if (turn < 2 * kPasses)
        v_units[turn - kPasses] = values.fetch(v, turn - kPasses);
    };
    FOR_UNROLLED (turn, kAhead)
      fetch(turn);
    wait_for_room();
    FOR_UNROLLED (turn, 2 * kPasses) {
      if (turn < kPasses)
        Keys::widen(k, turn, k_units[turn]);
      else
        Values::widen(v, turn - kPasses, v_units[turn - kPasses]);
      fetch(turn + kAhead);
    }
  }

private:
  DEVICE static const u8 *key_source(const Sources &from, const KeyPlace &key, int head) {
    return key.bad ? nan_key.bytes : from.k.at(key.page, key.offset, head);
  }
};

// One key's scales, as they are stored: one for each kGroup channels, a float or an exponent byte.
template <int kDim, int kGroup, int kBytes> struct KeyScales {
  static constexpr int kWords = ceil_div(ceil_div(kDim, kGroup) * kBytes, 4);
  u32 words[kWords];

  DEVICE void load(const u8 *source, bool present) {
    FOR_UNROLLED (i, kWords)
      words[i] = present ? __ldg(reinterpret_cast<const u32 *>(source) + i) : 0;
  }
  DEVICE KeyScales of_lane(int lane) const {
    KeyScales theirs;
    FOR_UNROLLED (i, kWords)
      theirs.words[i] = __shfl_sync(kAllLanes, words[i], lane);
    return theirs;
  }
  // Of the channel `first + further`. `first` is a constant multiple of 128, and picks the word.
  DEVICE float at(int first, int further) const {
    static_assert(kBytes == 4 ? kGroup % 128 == 0 : kGroup >= 32);
    const u32 word = words[first / kGroup * kBytes / 4];
    if constexpr (kBytes == 4)
      return __uint_as_float(word);
    // The byte 0 stands for 2^-127, which is subnormal, and 255 for NaN.
    const u32 exponent = word >> (first + further) / kGroup % 4 * 8 & 0xff;
    return __uint_as_float(exponent == 0xff ? ~0u : greater(exponent << 23, 1u << 22));
  }
};

// int8 or 8-bit floats, with a float scale for each key and each value.
template <class From> class ScaledStorage {
  using Code = Select<Config::kInt8Pages, Int8, Config::Page>;
  using Keys = Gather<Code, Held, Config::kHeadDim, KeyTile>;
  using Values = Gather<Code, Held, Config::kValueDim, ValueTile>;

public:
  static constexpr bool kWidens = true;

  DEVICE void start(KeyTile &k, ValueTile &v, const From &from, const KeyPlace &key, int head) {
    k_scale_.load(key.bad ? nan_key.bytes : from.k_scales.at(key.page, key.offset, head),
                  key.present);
    v_scale_.load(from.v_scales.at(key.page, key.offset, head), key.read);
    Keys::start(k, from.k.at(key.page, key.offset, head), key.read);
    Values::start(v, from.v.at(key.page, key.offset, head), key.read);
  }
  DEVICE void widen(KeyTile &k, ValueTile &v) const {
    Keys::widen(k, k_scale_), Values::widen(v, v_scale_);
  }

private:
  KeyScales<512, 512, 4> k_scale_, v_scale_;
};

// FlashMLA's formats: kCodedDim 8-bit floats in `v`, and the scales of their groups. The bfloat16
// channels in `k` are the rope part, or with kRopeless the last of the latent part.
template <class From, int kCodedDim = Config::kCodedDim> class PackedStorage {
  static constexpr int kRestDim = Config::kValueDim - kCodedDim;
  using CodedTile = SharedTile<Config::kKeys, kCodedDim>;
  using Codes = Gather<Config::Page, Held, kCodedDim, CodedTile>;
  using Rest = Gather<Held, Held, Config::kHeadDim, KeyTile>;

public:
  static constexpr bool kWidens = true;

  DEVICE void start(KeyTile &k, ValueTile &v, const From &from, const KeyPlace &key, int head) {
    const u8 *rest = from.k.at(key.page, key.offset, head);
    scales_.load(from.v_scales.at(key.page, key.offset, head), key.read);
    Codes::start(coded(v), from.v.at(key.page, key.offset, head), key.read);
    if constexpr (kRestDim > 0) {
      static_assert(kRestDim == KeyTile::kColumns);
      Rest::start(*reinterpret_cast<KeyTile *>(&coded(v) + 1), rest, key.read);
    }
    Rest::start(k, key.bad ? nan_key.bytes : rest, Config::kRopeless ? key.bad : key.present);
  }
  DEVICE void widen(KeyTile &, ValueTile &v) const { Codes::widen(coded(v), scales_); }

private:
  DEVICE static CodedTile &coded(ValueTile &v) { return *reinterpret_cast<CodedTile *>(&v); }

  KeyScales<kCodedDim, Config::kScaleGroup, Config::kScaleBytes> scales_;
};

// The last two are templates so that they are compiled only where `Sources` has scales.
using Storage = Select<!Config::kStoredScales, PlainStorage,
                       Select<Config::kLatent, PackedStorage<Sources>, ScaledStorage<Sources>>>;

} // namespace attnkit
