// The consumer of 16-line tiles, for decoding. Its four warps use `mma.sync` on different keys of
// a stage, each with a softmax of its own, and merge at the end. Where a head is too large for one
// warp's registers, kSlices warps take the same keys and different channels.
#include "cuda/serving/attend.cuh"
#include "cuda/serving/blend.cuh"

namespace attnkit {

// Some channels of the 16 queries, as the left operand of the dot products.
template <int kDim, int kChannels> class WarpQueries {
public:
  // `row(half)` is the address of a line, or null. With kRescales its dot products need `factors`.
  template <class Row> DEVICE void load(Row row, int first_channel, float (&factors)[2]) {
    FOR_UNROLLED (half, 2) {
      const u8 *data = row(half);
      FOR_UNROLLED (pair, kChannels / 8) {
        const int channel = first_channel + pair_channel<kFours>(pair);
        at(half, pair) = data && channel < kDim ? read(data, channel) : 0;
      }
    }
    if constexpr (kRescales)
      FOR_UNROLLED (half, 2)
        factors[half] = to_float16(half);
  }

  // Adds the dot products with the tile's rows from `first_key` on.
  template <int kColumns, class Tile>
  DEVICE void dot(Accumulator<kColumns> &scores, const Tile &tile, int first_key,
                  int first_channel) const {
    const int row = first_key + lane_index() % 8 + lane_index() / 16 * 8;
    const int column = first_channel / (kFours ? 2 : 1) + lane_index() / 8 % 2 * 8;
    FOR_UNROLLED (i, kChannels / (kFours ? 32 : 16))
      FOR_UNROLLED (block, kColumns / 16) {
        u32 k[4];
        load_matrices(k, tile.address(row, column + i * 16) + block * 16 * 128);
        FOR_UNROLLED (eight, 2) {
          const int slot = block * 4 + eight * 2;
          if constexpr (kFours)
            FOR_UNROLLED (step, 2) {
              const uint2 wide = widen_four<Config::Page, Float16>(k[2 * eight + step]);
              warp_matmul<Element>(scores, slot, slot + 1, fragments_.pairs[2 * i + step], wide.x,
                                   wide.y);
            }
          else
            warp_matmul<Element>(scores, slot, slot + 1, fragments_.pairs[i], k[2 * eight],
                                 k[2 * eight + 1]);
        }
      }
  }

  // `ldmatrix` gives a lane four neighbouring channels of 8-bit keys, so the queries follow suit.
  static constexpr bool kFours = kBytesOf<Config::Page> == 1;
  // 8-bit keys widen to float16 in one instruction, so bfloat16 queries go there too.
  static constexpr bool kRescales = kFours && kSame<Config::Query, BFloat16>;

private:
  DEVICE u32 &at(int half, int pair) { return fragments_.pairs[pair / 2][pair % 2 * 2 + half]; }

  DEVICE static u32 read(const u8 *row, int channel) {
    if constexpr (kBytesOf<Config::Query> == 1)
      return widen_four<Config::Query, Float16>(*reinterpret_cast<const u16 *>(row + channel)).x;
    else
      return *reinterpret_cast<const u32 *>(row + 2 * channel);
  }

  // Divides a line by the power of two that puts its largest entry just below float16's limit.
  DEVICE float to_float16(int half) {
    float peak = 0.0f;
    FOR_UNROLLED (pair, kChannels / 8)
      peak = fmaxf(peak, fmaxf(fabsf(BFloat16::widen(at(half, pair))),
                               fabsf(BFloat16::widen(at(half, pair) >> 16))));
    const int exponent = clamp((__float_as_int(quad_max(peak)) >> 23) - 14, 1, 253);
    const float inverse = __int_as_float((254 - exponent) << 23);
    FOR_UNROLLED (pair, kChannels / 8)
      at(half, pair) = Float16::pack(BFloat16::widen(at(half, pair)) * inverse,
                                     BFloat16::widen(at(half, pair) >> 16) * inverse);
    return __int_as_float(exponent << 23);
  }

  Fragments<Element, kChannels> fragments_;
};

class Consumer {
  static constexpr int kSlices = Config::kSlices, kKeyGroups = 4 / kSlices;
  static constexpr int kWarpKeys = kKeys / kKeyGroups;
  static constexpr int kDepth = Config::kHeadWidth / kSlices;
  static constexpr int kChannels = Config::kValueWidth / kSlices;
  using Queries = WarpQueries<Config::kHeadDim, kDepth>;
  using Scores = Accumulator<kWarpKeys>;
  using Output = Accumulator<kChannels>;
  static constexpr bool kFours = Queries::kFours;
  static_assert(kWarpKeys % 16 == 0 && kChannels % 32 == 0 && kDepth % (kFours ? 32 : 16) == 0);

public:
  using Tiles = Ring<Config::Page>;

  // Consumers read their own queries.
  struct QueryLoader {
    template <class... Ignored> DEVICE void load(Ignored &...) {}
  };

  // Each lane has its own word of every row here.
  struct Exchange {
    Buffers<float[4][2 * Scores::kSlots][32], (kSlices > 1 ? 2 : 0)> dots;
    Buffers<float[Output::kSlots + 1][32], 4 - kSlices> results;

    DEVICE void init() {}
  };

  template <class Shared>
  DEVICE void attend(const Arguments &in, Shared &shared, const Work &work, int steps) {
    const int line = lane_index() / 4;
    const auto rows_of = [&](const Source &source) {
      return [&](int half) {
        const Line own(work.lines, line + 8 * half);
        return line + 8 * half < work.lines.count ? source.at(own.token, 0, own.head) : nullptr;
      };
    };
    float factors[2];
    Queries q;
    WarpQueries<Config::kValueDim, kChannels> q_latent;
    q.load(rows_of(in.sources.q), slice() * kDepth, factors);
    if constexpr (Config::kLatent)
      q_latent.load(rows_of(in.sources.q_latent), slice() * kChannels, factors);
    const RowScores rows(in.batch, in.options, work, line);
    TileSoftmax softmax;
    Output out;
    out.clear();

    const int own_key = key_group() * kWarpKeys;
#pragma unroll 1
    for (int key = work.keys.begin + own_key; steps > 0; --steps, key += kKeys) {
      Scores scores;
      scores.clear();
      shared.pipeline.wait(at_);
      q.dot(scores, shared.tiles.k[at_.stage()], own_key, slice() * kDepth);
      if constexpr (Config::kLatent)
        q_latent.dot(scores, shared.tiles.v[at_.stage()], own_key, slice() * kChannels);
      if constexpr (Queries::kRescales)
        scores.scale_rows(factors);
      if constexpr (kSlices > 1)
        sum_slices(shared.exchange, scores);
      rows.apply(scores, key);
      softmax.weigh(scores, rows.unit(), {-0.0f, -0.0f});
      softmax.rescale(out);
      Fragments<Element, kWarpKeys> weights;
      weights.round_from(scores);
      add_values(out, weights, shared.tiles.v[at_.stage()], own_key);
      shared.pipeline.release(at_);
      at_.advance();
    }

    FOR_UNROLLED (half, 2) {
      if (8 * half >= uniform(work.lines.count))
        break;
      const int own = line + 8 * half;
      RowResult result = softmax.finish(half, key_group() ? -infinity() : sink_of(in, work, own));
      if constexpr (kKeyGroups > 1)
        result = merge_key_groups(shared.exchange, out, half, result);
      if (key_group() == 0)
        store_line<kFours>(in, work, own, slice() * kChannels, out, half, result);
    }
  }

private:
  DEVICE int slice() const { return warp_ % kSlices; }
  DEVICE int key_group() const { return warp_ / kSlices; }
  DEVICE static void synchronise() { named_barrier_wait(1, kGroupThreads); }

  // Every slice adds in the same order, and so gets the same bits. Two buffers save a barrier.
  DEVICE void sum_slices(Exchange &exchange, Scores &scores) {
    auto &dots = exchange.dots[buffer_ ^= 1];
    FOR_UNROLLED (i, 2 * Scores::kSlots)
      dots[warp_][i][lane_index()] = scores.values[i];
    synchronise();
    scores.clear();
    FOR_UNROLLED (other, kSlices)
      FOR_UNROLLED (i, 2 * Scores::kSlots)
        scores.values[i] += dots[key_group() * kSlices + other][i][lane_index()];
  }

  template <class Tile>
  DEVICE void add_values(Output &out, const Fragments<Element, kWarpKeys> &weights,
                         const Tile &tile, int first_key) const {
    const int row = first_key + lane_index() % 16;
    const int column = slice() * kChannels / (kFours ? 2 : 1) + lane_index() / 16 * 8;
    FOR_UNROLLED (block, kWarpKeys / 16)
      FOR_UNROLLED (i, kChannels / (kFours ? 32 : 16)) {
        u32 v[4];
        load_matrices_transposed(v, tile.address(row, column + i * 16) + block * 16 * 128);
        FOR_UNROLLED (eight, 2) {
          const u32 low = v[2 * eight], high = v[2 * eight + 1];
          if constexpr (kFours) {
            // A word is an even and an odd channel of two keys. Each channel gets its own matmul.
            const uint2 early = widen_four<Config::Page, Float16>(__byte_perm(low, 0, 0x3120));
            const uint2 late = widen_four<Config::Page, Float16>(__byte_perm(high, 0, 0x3120));
            const int slot = i * 8 + eight * 4;
            warp_matmul<Element>(out, slot, slot + 2, weights.pairs[block], early.x, late.x);
            warp_matmul<Element>(out, slot + 1, slot + 3, weights.pairs[block], early.y, late.y);
          } else {
            const int slot = i * 4 + eight * 2;
            warp_matmul<Element>(out, slot, slot + 1, weights.pairs[block], low, high);
          }
        }
      }
  }

  // Leaves the first key group with the result over all keys.
  DEVICE RowResult merge_key_groups(Exchange &exchange, Output &out, int half,
                                    RowResult own) const {
    FOR_UNROLLED (slot, Output::kSlots)
      out.at(half, slot) *= own.factor;
    synchronise();
    if (key_group() > 0) {
      auto &mine = exchange.results[warp_ - kSlices];
      FOR_UNROLLED (slot, Output::kSlots)
        mine[slot][lane_index()] = out.at(half, slot);
      mine[Output::kSlots][lane_index()] = own.lse;
    }
    synchronise();
    if (key_group() > 0)
      return own;
    SoftmaxRow row;
    blend(row, own.lse);
    FOR_UNROLLED (other, kKeyGroups - 1) {
      const auto &theirs = exchange.results[other * kSlices + warp_];
      const Blend by = blend(row, theirs[Output::kSlots][lane_index()]);
      FOR_UNROLLED (slot, Output::kSlots)
        out.at(half, slot) = by.of(out.at(half, slot), theirs[slot][lane_index()]);
    }
    return row.finish();
  }

  const u32 warp_ = uniform(threadIdx.x / 32) % 4u;
  u32 buffer_ = 0;
  Cursor<kStages> at_;
};

extern "C" __global__
__launch_bounds__(Config::kThreads, Config::kBlocksPerUnit) void attnkit_attend(
    PARAMETER Batch batch, PARAMETER Sources sources, PARAMETER Options options,
    PARAMETER Schedule schedule, PARAMETER Results results) {
  run_block<Consumer>({batch, sources, options, schedule, results});
}

} // namespace attnkit
