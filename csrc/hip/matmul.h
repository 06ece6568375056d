// The two products of a matrix A in a wave's registers with a tile B in LDS: `gemm_nt` is A B^T and
// `gemm_nn` is A B.
//
// Each runs in stages. A stage starts the next one's LDS reads, and then alternates its MFMAs with
// other instructions, which issue while the matrix unit is busy. The caller gives those as
// `beside(Stage)`: that is how a main loop states its schedule.
#pragma once
#include "hip/tile.h"

namespace attnkit {

struct Stage {
  int index, count;

  DEVICE bool is_last() const { return index == count - 1; }
  // The stage in which to start the next product's first LDS reads, so that they arrive in time.
  DEVICE bool is_last_but_one() const { return index == greater(count - 2, 0); }

  // For `gemm_nt`: the first stage at whose start part number `part` of the result is complete.
  DEVICE int after(int part, int parts) const { return ceil_div((part + 1) * count, parts); }

  // Calls `body(i)` for this stage's share of `pieces`, so that all stages together do each once.
  template <class Body> DEVICE void share(int pieces, Body body) const {
    UNROLL for (int i = 0; i < pieces; i++) {
      if (i * count / pieces == index) [[clang::always_inline]]
        body(i);
    }
  }
};

// Whether a product starts from LDS reads that its caller issued earlier. A Hygon DCU lacks the
// registers to hold them, so there the product reads again.
constexpr bool kReadsAhead = !kHygon;

struct Nothing {
  template <class... Any> DEVICE void operator()(const Any &...) const {}
};

// Ends a stage, and tells the compiler to put three other instructions after each of its MFMAs.
// That many can issue while the MFMA runs.
template <int kMfmas> DEVICE void end_stage() {
  if constexpr (!kHygon) {
    constexpr int kVector = 0x2, kScalar = 0x4, kMatrix = 0x8, kGlobal = 0x10, kLds = 0x80;
    constexpr int kTranscendental = 0x400;
    repeat<kMfmas>([](auto) {
      __builtin_amdgcn_sched_group_barrier(kMatrix, 1, 0);
      __builtin_amdgcn_sched_group_barrier(kVector | kTranscendental | kScalar | kGlobal | kLds, 3,
                                           0);
    });
  }
  keep_order();
}

// Calls `product(multiply)` once for each entry of the fragments, with a `multiply(a, b, c)` that
// adds that entry's term in float32. See denormals.h.
template <class T, class Product> DEVICE void run_in_float32(Product product) {
  _Pragma("nounroll") for (u32 entry = 0; entry < 8; entry++) {
    asm volatile("" ::: "memory"); // else the whole tile would be kept in registers
    [[clang::always_inline]] product(
        [&](Fragment a, Fragment b, Quad c) { return float32_mfma<T>(a, b, c, entry); });
  }
}

// The LDS reads for the first stage of `gemm_nt`. The caller issues them during the previous
// product.
template <class Tile> struct FirstRows {
  static constexpr int kCount = 2, kSteps = Tile::kRowBytes / 64;
  Fragment rows[kCount];

  FirstRows() = default;
  DEVICE explicit FirstRows(const Tile &tile) {
    UNROLL for (int i = 0; i < kCount; i++) { rows[i] = tile.read_rows(i / kSteps, i % kSteps); }
  }
};

// The dot product of each of `lines` with each row of the tile, as for Q K^T. It calls
// `beside(stage, result)` in each stage, and once more after the last. The result is completed in
// parts of 16 columns, one after another, so `beside` can use the early ones.
template <bool kFloat32, class Tile, int kBlocks, int kSteps, class Beside = Nothing>
DEVICE Product<kBlocks, Tile::kRows> gemm_nt(const Registers<Fragment, kBlocks, kSteps> &lines,
                                             const Tile &tile, const FirstRows<Tile> &first,
                                             Beside beside = {}) {
  using T = typename Tile::Element;
  constexpr int kParts = Tile::kRows / kLines, kReads = kSteps * kParts;
  constexpr int kBatch = FirstRows<Tile>::kCount, kStages = kReads / kBatch;
  Product<kBlocks, Tile::kRows> result;
  const auto add_read = [&](auto multiply, int read, Fragment row) {
    UNROLL for (int block = 0; block < kBlocks; block++) {
      Quad &sum = result[block][read / kSteps];
      sum = multiply(row, lines[block][read % kSteps], sum);
    }
  };
  if constexpr (kFloat32) {
    run_in_float32<T>([&](auto multiply) {
      UNROLL for (int i = 0; i < kReads; i++) {
        [[clang::always_inline]] add_read(multiply, i, tile.read_rows(i / kSteps, i % kSteps));
        keep_order();
      }
    });
    UNROLL for (int i = 0; i <= kStages; i++) {
      [[clang::always_inline]] beside(Stage{i, kStages}, result);
    }
    return result;
  }
  Fragment rows[kReads];
  UNROLL for (int i = 0; i < kBatch; i++) {
    rows[i] = (kReadsAhead ? first : FirstRows(tile)).rows[i];
  }
  // In a `for` loop, the compiler would hoist what `beside` computes out of its stage.
  repeat<kStages>([&](auto stage) {
    constexpr int kFirst = stage * kBatch;
    UNROLL for (int i = kFirst + kBatch; i < lesser(kFirst + 2 * kBatch, kReads); i++) {
      rows[i] = tile.read_rows(i / kSteps, i % kSteps);
    }
    if constexpr (stage + 1 < kStages)
      wait_for_lds<kBatch>(); // once, and not for each read
    keep_order();
    UNROLL for (int i = kFirst; i < kFirst + kBatch; i++) {
      [[clang::always_inline]] add_read(mfma<T>, i, rows[i]);
    }
    [[clang::always_inline]] beside(Stage{stage, kStages}, result);
    end_stage<kBatch * kBlocks * kMfmasPerFragment<T>>();
  });
  [[clang::always_inline]] beside(Stage{kStages, kStages}, result);
  return result;
}

// Adds `weights` times the tile to `sums`, as for P V.
//
// `sums` may cover only the tile's first panels, and its channels are in the order that
// `Tile::adjacent` describes. The stages are divided equally among the kSteps fragments of the
// weights, and `beside` may compute a fragment as late as in the first stage that uses it. `first`
// is `tile.read_columns(0, 0)`, which the caller issues during the previous product.
template <bool kFloat32, class Tile, int kBlocks, int kSteps, int kParts, class Beside = Nothing>
DEVICE void gemm_nn(Registers<Quad, kBlocks, kParts> &sums,
                    const Registers<Fragment, kBlocks, kSteps> &weights, const Tile &tile,
                    const typename Tile::Columns &first, Beside beside = {}) {
  using T = typename Tile::Element;
  constexpr int kInPanel = Tile::kPanelBlocks, kPanels = kParts / kInPanel;
  constexpr int kReads = kSteps * kPanels, kStages = kSteps * kParts;
  static_assert(kPanels * kInPanel == kParts);
  const auto read = [&](int i) { return tile.read_columns(i / kPanels, i % kPanels); };
  const auto add_stage = [&](auto multiply, int i, Fragment fragment) {
    UNROLL for (int block = 0; block < kBlocks; block++) {
      Quad &sum = sums[block][i % kParts];
      sum = multiply(fragment, weights[block][i / kParts], sum);
    }
  };
  if constexpr (kFloat32) {
    UNROLL for (int i = 0; i < kStages; i++) { [[clang::always_inline]] beside(Stage{i, kStages}); }
    run_in_float32<T>([&](auto multiply) {
      UNROLL for (int i = 0; i < kStages; i++) {
        [[clang::always_inline]] add_stage(multiply, i, read(i / kInPanel).fragment(i % kInPanel));
        keep_order();
      }
    });
    return;
  }
  // LDS is read one panel ahead and transposed one stage ahead, so that no MFMA waits for its
  // operand. Where the MFMAs are slower, fewer stages cover a read's latency. The read then starts
  // a stage later, which saves registers.
  constexpr int kReadAt = (kFlushesDenormals || kHygon) && kInPanel == 4 ? 1 : 0;
  typename Tile::Columns columns[kReads];
  Fragment fragments[kStages];
  columns[0] = kReadsAhead ? first : read(0);
  fragments[0] = columns[0].fragment(0);
  UNROLL for (int i = 0; i < kStages; i++) {
    // One wait serves a whole panel, which was read several stages ago.
    if ((i + !Tile::kTransposingRead) % kInPanel == 0 && i + 1 < kStages) {
      wait_for_lds<0>();
      keep_order();
    }
    if (i % kInPanel == kReadAt && i + kInPanel - kReadAt < kStages)
      columns[i / kInPanel + 1] = read(i / kInPanel + 1);
    if (i + 1 < kStages)
      fragments[i + 1] = columns[(i + 1) / kInPanel].fragment((i + 1) % kInPanel);
    [[clang::always_inline]] beside(Stage{i, kStages});
    [[clang::always_inline]] add_stage(mfma<T, Weight<T>>, i, fragments[i]);
    end_stage<kBlocks * kMfmasPerFragment<T>>();
  }
}

} // namespace attnkit
