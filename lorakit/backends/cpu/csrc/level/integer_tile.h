// The inner loops of integer products. A tile sums one run exactly, and adds that times its scales to the output.
#pragma once

#include "narrow_widening.h"

namespace lorakit {
namespace {

// Where the totals of a tile's rows come from and go to. The first run starts from the bias, with a stride of zero.
struct Totals {
  const float* source;
  Index source_stride;
  float* target;
  Index target_stride;

  Totals from_row(Index row) const {
    return {source + row * source_stride, source_stride, target + row * target_stride, target_stride};
  }

  template <int Rows, int Panels>
  LORAKIT_INLINE void fetch() const {
    for (int row = 0; row < Rows; ++row) {
      for (int panel = 0; panel < Panels; ++panel)
        __builtin_prefetch(target + row * target_stride + panel * kPanelWidth, 1);
    }
  }
};

// One run of some panels, widened once for many rows.
template <int Panels>
struct WideSlab {
  static constexpr int kVectors = Panels * kPanelVectors;

  alignas(kLineBytes) Shorts weights[kLongestRun / 2][kVectors];
  float scales[Panels * kPanelWidth];
  Index pairs;
};

// Asks for some panels' memory, a little at each call.
template <int Panels>
struct Fetcher {
  const char* next;
  Index panel_bytes;
  Index pace;

  LORAKIT_INLINE void advance() {
    LORAKIT_UNROLL
    for (int panel = 0; panel < Panels; ++panel) __builtin_prefetch(next + panel * panel_bytes, 0, 2);
    next += pace;
  }
};

// A tile advances its fetcher once for so many pairs.
constexpr Index kPairsForFetch = 2;

// A line of 4-bit codes is so much work that little else is under way to hide a wait for the second-level cache.
template <Format format>
constexpr int kStreamLocality = Layout<format>::kStepLines == 1 ? 3 : 2;

template <int Rows, int Panels>
struct IntegerTile {
  static constexpr int kVectors = Panels * kPanelVectors;

  Integers sums[Rows][kVectors];

  LORAKIT_INLINE IntegerTile() {
    each([&](int row, int vector) { sums[row][vector] = Integers{}; });
  }

  static LORAKIT_INLINE void each(auto body) {
    LORAKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LORAKIT_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) body(row, vector);
    }
  }

  // One vector at a time, or the sums would live in memory.
  LORAKIT_INLINE void copy_from(const IntegerTile& other) {
    each([&](int row, int vector) { sums[row][vector] = other.sums[row][vector]; });
  }

  LORAKIT_INLINE void add(const InputRun* inputs, int row, int vector, Index pair, Shorts weights) {
    sums[row][vector] = add_pair_products(sums[row][vector], splat_pair(inputs[row].values + 2 * pair), weights);
  }

  LORAKIT_INLINE Fetcher<Panels> accumulate(const InputRun* inputs, const WideSlab<Panels>& slab,
                                            Fetcher<Panels> fetcher) {
    const Index pairs = slab.pairs;
    // The next tile's inputs follow these, and take a line for each turn of the loop at most.
    const char* next_inputs = reinterpret_cast<const char*>(inputs + Rows);
    Index first = 0;
    do {
      fetcher.advance();
      __builtin_prefetch(next_inputs);
      next_inputs += kLineBytes;
      LORAKIT_UNROLL
      for (Index offset = 0; offset < kPairsForFetch; ++offset) {
        const Index pair = first + offset;
        each([&](int row, int vector) { add(inputs, row, vector, pair, slab.weights[pair][vector]); });
      }
      first += kPairsForFetch;
    } while (first < pairs);
    return fetcher;
  }

  // Straight from the stored form, while asking for the memory `distance` bytes on.
  template <Format format>
  LORAKIT_INLINE void accumulate(const InputRun* inputs, const NarrowParts& parts, const char* header, Index group,
                                 Index distance) {
    const auto fetch = [distance](const char* step) LORAKIT_INLINE_LAMBDA {
      LORAKIT_UNROLL
      for (Index offset = 0; offset < kStepBytes<format>; offset += kLineBytes)
        __builtin_prefetch(step + distance + offset, 0, kStreamLocality<format>);
    };
    // A lone row's additions would wait for each other, so two chains take turns.
    IntegerTile other;
    widen_group<format>(parts, header, group, fetch, [&](Index pair, int vector, Shorts weights) LORAKIT_INLINE_LAMBDA {
      LORAKIT_UNROLL
      for (int row = 0; row < Rows; ++row) add(inputs, row, vector, pair, weights);
      if constexpr (Rows == 1) {
        const Integers latest = sums[0][vector];
        sums[0][vector] = other.sums[0][vector];
        other.sums[0][vector] = latest;
      }
    });
    if constexpr (Rows == 1) each([&](int, int vector) { sums[0][vector] += other.sums[0][vector]; });
  }

  LORAKIT_INLINE void add_to(Totals totals, const InputRun* inputs, const float* scales) const {
    each([&](int row, int vector) {
      const Floats sum = __builtin_convertvector(sums[row][vector], Floats) * load(scales + vector * kLanes);
      const Floats before = load(totals.source + row * totals.source_stride + vector * kLanes);
      const Floats after = multiply_add(sum, splat(inputs[row].scale), before);
      save(totals.target + row * totals.target_stride + vector * kLanes, after);
    });
  }
};

}  // namespace
}  // namespace lorakit
