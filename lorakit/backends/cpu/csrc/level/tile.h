// The inner loop of every product in float32, attention included.
//
// Each output is a single chain of multiply-adds in input order. A tile's shape decides only which
// chains advance side by side, so an output has the same bits whatever else is in the batch.
#pragma once

#include "vector.h"

namespace lorakit {
namespace {

// Line n of panel p asks for the memory `start + n * pace + p * skew` bytes from that panel's beginning.
template <int Locality>
struct Lookahead {
  Index start;
  Index pace = kLineBytes;
  Index skew = 0;
};

using IntoFirstCache = Lookahead<3>;
using IntoSecondCache = Lookahead<2>;

template <int Rows, int Panels>
struct Tile {
  static constexpr int kVectors = Panels * kPanelVectors;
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

  // Takes up the chains that `save_to` left.
  LORAKIT_INLINE void load_from(const float* saved, Index stride) {
    each([&](int row, int vector) { sums[row][vector] = load(saved + row * stride + vector * kLanes); });
  }

  // For weights that were widened, input after input. Meanwhile it asks for one bfloat16 panel of that depth.
  LORAKIT_INLINE void accumulate_widened(const float* input, Index stride, const float* widened, Index depth,
                                         const char* wanted) {
#pragma GCC unroll 2
    for (Index k = 0; k < depth; ++k) {
      __builtin_prefetch(wanted + k * kLineBytes / 2, 0, 2);
      each([&](int row, int vector) {
        const Floats weight = load(widened + (k * kVectors + vector) * kLanes);
        sums[row][vector] = add_product(sums[row][vector], splat(input[row * stride + k]), weight);
      });
    }
  }

  template <Format format>
  LORAKIT_INLINE void accumulate(const float* input, Index stride, const Lines& panels, Index depth, auto ahead) {
    if constexpr (format == Format::float32) {
      for (Index k = 0; k < depth; ++k) {
        prefetch(panels, k, ahead);
        add_input(input + k, stride, panels, k * kLineBytes, [](Words words) { return (Floats)words; });
      }
    } else {
      const auto first = [](Words words) { return first_of_pairs(words); };
      const auto second = [](Words words) { return second_of_pairs(words); };
      Index offset = 0;
      for (Index line = 0; line < depth / 2; ++line, offset += kLineBytes) {
        prefetch(panels, line, ahead);
        add_input(input + 2 * line, stride, panels, offset, first);
        // Hides that the line is the same, or GCC would hold it in registers and spill the sums.
        asm volatile("" : "+r"(offset));
        add_input(input + 2 * line + 1, stride, panels, offset, second);
      }
      if (depth % 2) add_input(input + depth - 1, stride, panels, offset, first);
    }
  }

  LORAKIT_INLINE void save_to(float* output, Index stride) const {
    each([&](int row, int vector) { save(output + row * stride + vector * kLanes, sums[row][vector]); });
  }

  LORAKIT_INLINE void add_to(float* output, Index stride, Floats scale) const {
    each([&](int row, int vector) {
      float* target = output + row * stride + vector * kLanes;
      save(target, multiply_add(scale, sums[row][vector], load(target)));
    });
  }

 private:
  static LORAKIT_INLINE Words weights(const Lines& panels, Index offset, int vector) {
    return load<Words>(panels[vector / kPanelVectors] + offset + vector % kPanelVectors * sizeof(Words));
  }

  template <int Locality>
  static LORAKIT_INLINE void prefetch(const Lines& panels, Index line, Lookahead<Locality> ahead) {
    LORAKIT_UNROLL
    for (int panel = 0; panel < Panels; ++panel)
      __builtin_prefetch(panels[panel] + ahead.start + line * ahead.pace + panel * ahead.skew, 0, Locality);
  }

  template <class Widen>
  LORAKIT_INLINE void add_input(const float* input, Index stride, const Lines& panels, Index offset, Widen widen) {
    each([&](int row, int vector) {
      const Floats weight = widen(weights(panels, offset, vector));
      sums[row][vector] = add_product(sums[row][vector], splat(input[row * stride]), weight);
    });
  }
};

}  // namespace
}  // namespace lorakit
