// Four warps that multiply with `mma.sync`, on 16 lines each. In a 16-line tile, for decoding, they
// take different keys of a stage, each with a softmax of its own, and merge at the end. In a taller
// tile they take different lines. Where a head is too large for one warp's registers, a team of
// kSlices warps takes the same lines and keys, and different channels.
#pragma once
#include "cuda/serving/blend.cuh"
#include "cuda/serving/warp_queries.cuh"

namespace attnkit {

constexpr int kSlices = Config::kSlices, kLineGroups = Config::kRows / 16;
constexpr int kKeyGroups = 4 / kSlices / kLineGroups, kWarpKeys = kKeys / kKeyGroups;
static_assert(kLineGroups == 1 || kLineGroups * kSlices == 4);
constexpr int kDepth = Config::kHeadWidth / kSlices, kChannels = Config::kValueWidth / kSlices;
static_assert(kWarpKeys % 16 == 0 && kChannels % 32 == 0 && kDepth % (kFours ? 32 : 16) == 0);

using Scores = Accumulator<kWarpKeys>;
using Output = Accumulator<kChannels>;

// Each lane has its own word of every row here.
struct WarpExchange {
  Spares<float[4][2 * Scores::kSlots][32], (kSlices > 1 ? 2 : 0)> dots;
  Spares<float[Output::kSlots + 2][32], (kKeyGroups - 1) * kSlices> results;
};

class WarpConsumer {
public:
  DEVICE WarpConsumer(const Arguments &arguments, WarpExchange &exchange)
      : in_(arguments), exchange_(exchange) {}

  // Between `stages.wait` and `release`, its `keys()` and `values()` are those of one step.
  template <class Stages> DEVICE void attend(const Work &work, int steps, Stages &stages) {
    const int line = 16 * line_group() + lane_index() / 4;
    const auto rows_of = [&](const Source &source) {
      return [&](int half) {
        const Line own(work.lines, line + 8 * half);
        return line + 8 * half < work.lines.count ? source.at(own.token, 0, own.head) : nullptr;
      };
    };
    float factors[2];
    WarpQueries<Config::kHeadDim, kDepth> q;
    WarpQueries<Config::kValueDim, kChannels> q_latent;
    q.load(rows_of(in_.sources.q), slice() * kDepth, factors);
    if constexpr (Config::kLatent)
      q_latent.load(rows_of(in_.sources.q_latent), slice() * kChannels, factors);
    const RowScores rows(in_.batch, in_.options, in_.captured, work, line);
    TileSoftmax<Element> softmax;
    Output out;
    out.clear();

    const int own_key = key_group() * kWarpKeys;
#pragma unroll 1
    for (int key = work.keys.begin + own_key; steps > 0; --steps, key += kKeys) {
      Scores scores;
      scores.clear();
      const bool mixed = stages.wait(key, steps);
      q.dot(scores, stages.keys(), own_key, slice() * kDepth);
      if constexpr (Config::kLatent)
        q_latent.dot(scores, stages.values(), own_key, slice() * kChannels);
      if constexpr (kRescales)
        scores.scale_rows(factors);
      if constexpr (kSlices > 1)
        sum_slices(scores);
      rows.apply(scores, key, mixed);
      Fragments<Element, kWarpKeys> weights;
      softmax.weigh(scores, rows.to_log2(), weights, out);
      add_values(out, weights, stages.values(), own_key);
      stages.release();
    }

    FOR_UNROLLED (half, 2) {
      if (8 * half >= uniform(work.lines.count))
        break;
      const int own = line + 8 * half;
      RowResult result = softmax.finish(half, rows.to_score(), softmax.total(half),
                                        key_group() ? -infinity() : sink_of(in_, work, own));
      if constexpr (kKeyGroups > 1)
        result = merge_key_groups(out, half, result);
      if (key_group() == 0)
        store_line<kFours>(in_, work, own, slice() * kChannels, out, half, result);
    }
  }

private:
  DEVICE int slice() const { return warp_ % kSlices; }
  DEVICE int team() const { return warp_ / kSlices; }
  DEVICE int key_group() const { return kLineGroups > 1 ? 0 : team(); }
  DEVICE int line_group() const { return kLineGroups > 1 ? team() : 0; }
  DEVICE static void synchronise() { named_barrier_wait(1, kGroupThreads); }

  // Every slice adds in the same order, and so gets the same bits. Two buffers save a barrier.
  DEVICE void sum_slices(Scores &scores) {
    auto &dots = exchange_.dots[buffer_ ^= 1];
    FOR_UNROLLED (i, 2 * Scores::kSlots)
      dots[warp_][i][lane_index()] = scores.values[i];
    synchronise();
    scores.clear();
    FOR_UNROLLED (other, kSlices)
      FOR_UNROLLED (i, 2 * Scores::kSlots)
        scores.values[i] += dots[team() * kSlices + other][i][lane_index()];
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
  DEVICE RowResult merge_key_groups(Output &out, int half, RowResult own) const {
    FOR_UNROLLED (slot, Output::kSlots)
      out.at(half, slot) *= own.factor;
    synchronise();
    if (key_group() > 0) {
      auto &mine = exchange_.results[warp_ - kSlices];
      FOR_UNROLLED (slot, Output::kSlots)
        mine[slot][lane_index()] = out.at(half, slot);
      mine[Output::kSlots][lane_index()] = own.max;
      mine[Output::kSlots + 1][lane_index()] = own.sum;
    }
    synchronise();
    if (key_group() > 0)
      return own;
    SoftmaxRow row{own.max, own.sum};
    FOR_UNROLLED (other, kKeyGroups - 1) {
      const auto &theirs = exchange_.results[other * kSlices + warp_];
      const Blend by = blend(row, theirs[Output::kSlots][lane_index()],
                             theirs[Output::kSlots + 1][lane_index()]);
      FOR_UNROLLED (slot, Output::kSlots)
        out.at(half, slot) = by.of(out.at(half, slot), theirs[slot][lane_index()]);
    }
    return {1.0f, row.max, row.sum};
  }

  const Arguments &in_;
  WarpExchange &exchange_;
  const u32 warp_ = uniform(threadIdx.x / 32) % 4u;
  u32 buffer_ = 0;
};

} // namespace attnkit
