// Matrix products in float32, on weights in float32 or bfloat16.
#pragma once

#include "slabs.h"

namespace lorakit {
namespace {

// With 512-bit vectors, two thirds of the first-level cache. Narrower tiles read slowly enough for the second
// level to keep up, and gain from stopping less often.
constexpr Index kSlabBytes = (kLanes == 16 ? 32 : 64) * 1024;
// How far a lone tile looks ahead, over all the runs of memory that it reads side by side.
constexpr Index kLookaheadBytes = 4096;

// With 512-bit vectors, widening takes slots from the multiplier. From some number of tiles on, it pays to do it
// once for all of them.
constexpr bool kWidensAhead = kLanes == 16;
constexpr Index kTilesWorthWidening = 7;

template <int Panels>
LORAKIT_INLINE void widen(const Slab<Panels>& slab, float* widened) {
  constexpr int kWidth = Panels * kPanelWidth;
  for (Index line = 0; line < parts_of(slab.inputs, 2); ++line, widened += 2 * kWidth) {
    LORAKIT_UNROLL
    for (int column = 0; column < kWidth; column += kLanes) {
      const Words pairs = load<Words>(slab.panels[column / kPanelWidth] + line * kLineBytes + column % kPanelWidth * 4);
      save(widened + column, first_of_pairs(pairs));
      save(widened + kWidth + column, second_of_pairs(pairs));
    }
  }
}

template <int Rows, int Panels>
LORAKIT_INLINE void put_away(const Tile<Rows, Panels>& tile, const Product& product, const Band& band) {
  if (!band.output) return tile.save_to(band.sums, Panels * kPanelWidth);
  if (product.accumulate) return tile.add_to(band.output, product.output_stride, splat(product.scale));
  tile.save_to(band.output, product.output_stride);
}

template <int Rows, int Panels>
__attribute__((noinline)) void widened_tile(const Product& product, const Band& band, const Slab<Panels>& slab,
                                            const float* widened, const char* wanted) {
  Tile<Rows, Panels> tile;
  if (slab.first_input) tile.load_from(band.sums, Panels * kPanelWidth);
  tile.accumulate_widened(band.input, product.input_stride, widened, slab.inputs, wanted);
  put_away(tile, product, band);
}

// `ahead` comes by reference, since copying it here would wait for all the stores of the tile before.
template <int Rows, Format format, int Panels>
__attribute__((noinline)) void packed_tile(const Product& product, const Band& band, const Slab<Panels>& slab,
                                           const IntoSecondCache& ahead) {
  Tile<Rows, Panels> tile;
  if (slab.first_input) tile.load_from(band.sums, Panels * kPanelWidth);
  tile.template accumulate<format>(band.input, product.input_stride, slab.panels, slab.inputs, ahead);
  put_away(tile, product, band);
}

// Short panels, such as a LoRA's, follow one another closely enough to be one run. Asking for it in the order of
// its addresses lets the processor's own prefetcher join in, which keeps far more lines on their way.
template <int Panels>
IntoSecondCache lone_lookahead(const Product& product) {
  if (product.panel_bytes > kLookaheadBytes) return {kLookaheadBytes / Panels};
  return {kLookaheadBytes, Panels * kLineBytes, kLineBytes - product.panel_bytes};
}

template <int Panels, Format format>
void multiply_packed(const Product& product, const RowSplit& split, Index first, Index end, float* sums) {
  const DepthSplit step(product, kSlabBytes / Panels);
  const Index pace = parts_of(kLineBytes, split.tiles), share = step.bytes * pace / kLineBytes;
  const IntoSecondCache alone = lone_lookahead<Panels>(product);
  for_each_slab<Panels>(product, step, first, end, [&](const Slab<Panels>& slab) {
    for_each_band(product, split, slab, sums, [&]<int Rows>(Index tile, const Band& band) {
      // Several tiles each ask for their share of the next slab, so that memory stays busy for all of them.
      const IntoSecondCache in_turn{slab.next + tile * share, pace};
      packed_tile<Rows, format>(product, band, slab, split.tiles > 1 ? in_turn : alone);
    });
  });
}

template <int Panels>
void multiply_widened(const Product& product, const RowSplit& split, Index first, Index end, float* sums) {
  alignas(kLineBytes) float widened[kSlabBytes / sizeof(float)];
  const DepthSplit step(product, kSlabBytes / 2 / Panels);
  for_each_slab<Panels>(product, step, first, end, [&](const Slab<Panels>& slab) {
    widen(slab, widened);
    for_each_band(product, split, slab, sums, [&]<int Rows>(Index tile, const Band& band) {
      widened_tile<Rows>(product, band, slab, widened, slab.panels[tile % Panels] + slab.next);
    });
  });
}

template <Format format>
void multiply_as(const Product& product, float* sums) {
  const RowSplit split(product.rows);
  for_each_width(split, panels_for(product.columns), [&]<int Panels>(Index first, Index end) {
    if constexpr (format == Format::bfloat16 && kWidensAhead && Panels > 1) {
      if (split.tiles >= kTilesWorthWidening) return multiply_widened<Panels>(product, split, first, end, sums);
    }
    multiply_packed<Panels, format>(product, split, first, end, sums);
  });
}

void multiply(const Product& product, float* scratch) {
  if (product.format == Format::float32) return multiply_as<Format::float32>(product, scratch);
  multiply_as<Format::bfloat16>(product, scratch);
}

}  // namespace
}  // namespace lorakit
