// The one inner loop behind every matrix product, attention included.
//
// Each output is a single chain of multiply-adds in input order. A tile's shape decides only which
// chains advance side by side, so an output has the same bits whatever else is in the batch.
#pragma once

#include "vector.h"

namespace lorakit {
namespace {

// Line n of each panel asks for the memory `start + n * pace` bytes from that panel's beginning.
template <int Locality>
struct Lookahead {
  Index start;
  Index pace = kLineBytes;
};

using IntoFirstCache = Lookahead<3>;
using IntoSecondCache = Lookahead<2>;

template <int Rows, int Panels>
struct Tile {
  static constexpr int kVectors = Panels * kPanelVectors;
  // One row of floats runs at the speed of memory, where the processor's own prefetcher measures faster.
  static constexpr bool kPrefetches = Rows > 1;
  using Lines = const char* [Panels];

  Floats sums[Rows][kVectors];

  LORAKIT_INLINE Tile() {
    each([&](int row, int vector) { sums[row][vector] = Floats{}; });
  }

  // Unrolled in full, or the sums would live in memory instead of registers.
  template <class Body>
  static LORAKIT_INLINE void each(Body body) {
    LORAKIT_UNROLL
    for (int row = 0; row < Rows; ++row) {
      LORAKIT_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) body(row, vector);
    }
  }

  template <Format format>
  LORAKIT_INLINE void accumulate(const float* input, Index stride, const Lines& panels, Index depth, auto ahead) {
    if constexpr (format == Format::float32) {
      for (Index k = 0; k < depth; ++k) {
        if (kPrefetches) prefetch(panels, k, ahead);
        add_input(input + k, stride, panels, k, [](Words words) { return (Floats)words; });
      }
    } else {
      const auto first = [](Words words) { return first_of_pairs(words); };
      const auto second = [](Words words) { return second_of_pairs(words); };
      for (Index line = 0; line < depth / 2; ++line) {
        if (kPrefetches) prefetch(panels, line, ahead);
        add_input(input + 2 * line, stride, panels, line, first);
        add_input(input + 2 * line + 1, stride, panels, line, second);
      }
      if (depth % 2) add_input(input + depth - 1, stride, panels, depth / 2, first);
    }
  }

  // Sums each group of int8 weights apart, and adds that times its scale to `totals`, which holds row after row.
  static LORAKIT_INLINE void accumulate_groups(const float* input, Index stride, const Lines& panels, Index depth,
                                               auto ahead, float* totals) {
    constexpr Index kInputsInLine = kLineBytes / kPanelWidth;
    for (Index first = 0; first < depth; first += kGroupInputs) {
      const Index group = first / kGroupInputs, section = group / 2 * kSectionBytes;
      const Index start = section + kLineBytes + group % 2 * kGroupBytes, count = smaller(kGroupInputs, depth - first);
      Tile part;
      Index k = 0;
      if (group % 2 == 0) prefetch(panels, section / kLineBytes, ahead);
      for (; k + kInputsInLine <= count; k += kInputsInLine) {
        prefetch(panels, start / kLineBytes + k / kInputsInLine, ahead);
        LORAKIT_UNROLL
        for (Index i = 0; i < kInputsInLine; ++i)
          part.add_bytes(input + first + k + i, stride, panels, start + (k + i) * kPanelWidth);
      }
      for (; k < count; ++k) part.add_bytes(input + first + k, stride, panels, start + k * kPanelWidth);
      each([&](int row, int vector) {
        const Words scales = weights(panels, section / kLineBytes, vector);
        const Floats scale = group % 2 ? second_of_pairs(scales) : first_of_pairs(scales);
        float* total = totals + (row * kVectors + vector) * kLanes;
        save(total, multiply_add(scale, part.sums[row][vector], group ? load(total) : Floats{}));
      });
    }
  }

  // For inputs that were rounded to pairs of bfloat16, `lines` pairs to a row.
  LORAKIT_INLINE void accumulate_pairs(const char* input, const Lines& panels, Index lines, auto ahead) {
    for (Index line = 0; line < lines; ++line) {
      if (kPrefetches) prefetch(panels, line, ahead);
      each([&](int row, int vector) {
        const Words pair = Words{} + load<std::uint32_t>(input + 4 * (row * lines + line));
        sums[row][vector] = multiply_add_pairs(pair, weights(panels, line, vector), sums[row][vector]);
      });
    }
  }

  LORAKIT_INLINE void save_to(float* output, Index stride) const {
    each([&](int row, int vector) { save(output + row * stride + vector * kLanes, sums[row][vector]); });
  }

 private:
  static LORAKIT_INLINE Words weights(const Lines& panels, Index line, int vector) {
    const char* start = panels[vector / kPanelVectors] + line * kLineBytes;
    return load<Words>(start + vector % kPanelVectors * sizeof(Words));
  }

  template <int Locality>
  static LORAKIT_INLINE void prefetch(const Lines& panels, Index line, Lookahead<Locality> ahead) {
    LORAKIT_UNROLL
    for (int panel = 0; panel < Panels; ++panel)
      __builtin_prefetch(panels[panel] + ahead.start + line * ahead.pace, 0, Locality);
  }

  LORAKIT_INLINE void add_bytes(const float* input, Index stride, const Lines& panels, Index offset) {
    each([&](int row, int vector) {
      const Floats weight = widen_bytes(panels[vector / kPanelVectors] + offset + vector % kPanelVectors * kLanes);
      sums[row][vector] = add_product(sums[row][vector], splat(input[row * stride]), weight);
    });
    asm volatile("" ::: "memory");  // as below
  }

  template <class Widen>
  LORAKIT_INLINE void add_input(const float* input, Index stride, const Lines& panels, Index line, Widen widen) {
    each([&](int row, int vector) {
      const Floats weight = widen(weights(panels, line, vector));
      sums[row][vector] = add_product(sums[row][vector], splat(input[row * stride]), weight);
    });
    // Without this fence GCC hoists the next input's loads, runs out of registers and spills the sums.
    asm volatile("" ::: "memory");
  }
};

constexpr Index tiles_for(Index rows) { return (rows + kTileRows - 1) / kTileRows; }

template <int Panels, int Rows = kTileRows, class Body>
LORAKIT_INLINE void visit_tile(Index rows, Index row, Index panel, Body& body) {
  if constexpr (Panels <= kTilePanels[Rows]) {
    if (rows == Rows) return body.template operator()<Rows, Panels>(row, panel);
  }
  if constexpr (Rows > 1) visit_tile<Panels, Rows - 1>(rows, row, panel, body);
}

// Covers rows x panels with tiles, calling body<Rows, Panels>(first row, first panel) for each. Rows
// are the inner loop, so a panel is fetched once, and are split evenly, since a short tile is slow.
template <int Panels = kTilePanels[1], class Body>
void for_each_tile(Index rows, Index panels, Body body, Index panel = 0) {
  const Index tiles = tiles_for(rows), height = rows / tiles, taller = rows % tiles;
  if (Panels <= kTilePanels[height + (taller > 0)]) {
    for (; panel + Panels <= panels; panel += Panels) {
      for (Index tile = 0, row = 0; tile < tiles; row += height + (tile++ < taller)) {
        visit_tile<Panels>(height + (tile < taller), row, panel, body);
      }
    }
  }
  if constexpr (Panels > 1) for_each_tile<Panels / 2>(rows, panels, body, panel);
}

}  // namespace
}  // namespace lorakit
