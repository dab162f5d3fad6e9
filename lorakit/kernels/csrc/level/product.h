// Matrix products on packed weights.
#pragma once

#include "tile.h"

namespace lorakit {
namespace {

// Applies the bias or the scaled accumulation to a tile's sums, which `sums` holds row after row.
LORAKIT_INLINE void write_sums(const Product& product, const float* sums, Index rows, Index width, Index first_row,
                               Index first_column) {
  const Index columns = smaller(width, product.columns - first_column), stride = product.output_stride;
  const Floats scale = splat(product.scale);
  const bool accumulate = product.accumulate;
  const float* bias = product.bias;
  float* output = product.output + first_row * stride + first_column;
  for (Index column = 0; column < columns; column += kLanes) {
    const Index count = columns - column;
    for (Index row = 0; row < rows; ++row) {
      float* target = output + row * stride + column;
      Floats value = load(sums + row * width + column);
      if (bias) value += load_part(bias + first_column + column, count);
      if (accumulate) value = multiply_add(scale, value, load_part(target, count));
      save_part(target, value, count);
    }
  }
}

// Each tile of rows asks for its share of the next panels, so that memory stays busy for all of them. Long
// panels would not last in the cache until their turn, so there a tile looks only a little way down its own.
LORAKIT_INLINE IntoSecondCache lookahead(const Product& product, Index rows, Index panels, Index first_row) {
  constexpr Index kLongPanelBytes = 32 * 1024, kLittleWayBytes = 2048;
  if (product.panel_bytes > kLongPanelBytes) return {kLittleWayBytes};
  return {(panels * product.rows + first_row) * product.panel_bytes / product.rows,
          (kLineBytes * rows + product.rows - 1) / product.rows};
}

// `pairs` is the input rounded to bfloat16, and is used only if `paired`.
template <int Rows, int Panels, Format format, bool paired>
__attribute__((noinline)) void multiply_tile(const Product& product, const char* pairs, Index row, Index panel) {
  const char* panels[Panels];
  LORAKIT_UNROLL
  for (int index = 0; index < Panels; ++index) {
    panels[index] = product.panels + (panel + index) * product.panel_bytes;
  }
  const IntoSecondCache ahead = lookahead(product, Rows, Panels, row);
  const float* input = product.input + row * product.input_stride;
  alignas(kLineBytes) float sums[Rows * Panels * kPanelWidth];
  Tile<Rows, Panels> tile;
  if constexpr (format == Format::int8) {
    tile.accumulate_groups(input, product.input_stride, panels, product.depth, ahead, sums);
  } else if constexpr (paired) {
    const Index lines = (product.depth + 1) / 2;
    tile.accumulate_pairs(pairs + 4 * row * lines, panels, lines, ahead);
  } else {
    tile.template accumulate<format>(input, product.input_stride, panels, product.depth, ahead);
  }
  if constexpr (format != Format::int8) tile.save_to(sums, Panels * kPanelWidth);
  write_sums(product, sums, Rows, Panels * kPanelWidth, row, panel * kPanelWidth);
}

template <Format format, bool paired>
void multiply_tiles(const Product& product, const char* pairs) {
  for_each_tile(product.rows, panels_for(product.columns), [&]<int Rows, int Panels>(Index row, Index panel) {
    multiply_tile<Rows, Panels, format, paired>(product, pairs, row, panel);
  });
}

void round_to_pairs(const Product& product, std::uint16_t* target) {
  const Index depth = product.depth;
  for (Index row = 0; row < product.rows; ++row, target += depth + depth % 2) {
    const float* source = product.input + row * product.input_stride;
    for (Index k = 0; k < depth; ++k) target[k] = to_bfloat16(source[k]);
    if (depth % 2) target[depth] = 0;
  }
}

void multiply(const Product& product, float* scratch) {
  if (product.format == Format::float32) return multiply_tiles<Format::float32, false>(product, nullptr);
  if (product.format == Format::int8) return multiply_tiles<Format::int8, false>(product, nullptr);
  if (kHasPairProduct) round_to_pairs(product, reinterpret_cast<std::uint16_t*>(scratch));
  multiply_tiles<Format::bfloat16, kHasPairProduct>(product, reinterpret_cast<const char*>(scratch));
}

}  // namespace
}  // namespace lorakit
