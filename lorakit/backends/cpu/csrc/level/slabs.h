// The order of a matrix product's work. Strip by strip and slab by slab, every tile of rows takes its turn, and a
// tile's sums wait in memory for the next slab.
#pragma once

#include "tiling.h"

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

// Cuts a product's inputs into slabs of one size, so that each lasts long enough to fetch the next.
struct DepthSplit {
  Index inputs;
  Index bytes;

  DepthSplit(const Product& product, Index most_bytes) {
    // A panel can be cut only between pairs of inputs.
    const Index pair_bytes = product.format == Format::float32 ? 2 * kLineBytes : kLineBytes;
    const Index all = parts_of(product.depth, 2);
    const Index pairs = parts_of(all, parts_of(all, most_bytes / pair_bytes));
    inputs = 2 * pairs;
    bytes = pairs * pair_bytes;
  }
};

// Some inputs of one strip.
template <int Panels>
struct Slab {
  const char* panels[Panels];
  Index column;
  Index first_input;
  Index inputs;
  bool is_last;  // of its strip
  Index next;    // how many bytes further on the panels of the next slab begin
};

// One tile's rows of a slab.
struct Band {
  const float* input;
  float* sums;    // where they wait
  float* output;  // null, unless they are complete and can go there straight from the registers
};

template <int Panels>
LORAKIT_INLINE void for_each_slab(const Product& product, DepthSplit step, Index panel, Index end, auto body) {
  for (; panel < end; panel += Panels) {
    for (Index first = 0, offset = 0; first < product.depth; first += step.inputs, offset += step.bytes) {
      const bool is_last = first + step.inputs >= product.depth;
      const Index next = is_last ? Panels * product.panel_bytes - offset : step.bytes;
      Slab<Panels> slab{{}, panel * kPanelWidth, first, smaller(step.inputs, product.depth - first), is_last, next};
      for (int i = 0; i < Panels; ++i) slab.panels[i] = product.panels + (panel + i) * product.panel_bytes + offset;
      body(slab);
    }
  }
}

// Calls body<Rows>(tile, band) for each tile, and writes the complete sums that it leaves waiting.
template <int Panels>
LORAKIT_INLINE void for_each_band(const Product& product, const RowSplit& split, const Slab<Panels>& slab, float* sums,
                                  auto body) {
  constexpr Index kWidth = Panels * kPanelWidth;
  const float* input = product.input + slab.first_input;
  const bool is_direct = slab.is_last && !product.bias && slab.column + kWidth <= product.columns;
  for_each_tile<Panels>(split, [&]<int Rows>(Index tile, Index row) {
    float* output = is_direct ? product.output + row * product.output_stride + slab.column : nullptr;
    body.template operator()<Rows>(tile, Band{input + row * product.input_stride, sums + row * kWidth, output});
    if (slab.is_last && !is_direct) write_sums(product, sums + row * kWidth, Rows, kWidth, row, slab.column);
  });
}

}  // namespace
}  // namespace lorakit
