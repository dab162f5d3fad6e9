// Weights in the layout that the kernels read.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "memory.h"
#include "narrow/packing.h"
#include "rounded/integer_weights.h"

namespace lorakit {

// A row-major [outputs, inputs] array that belongs to the caller.
struct MatrixSource {
  const void* data;
  Index outputs;
  Index inputs;
  Format format;

  Index panel_bytes() const;
  Index packed_bytes() const;
};

class Matrix {
 public:
  // Stacks `parts` along the outputs. `bias` is empty, or has a value for each output.
  // With `rounding`, the weights are rounded to that integer format.
  Matrix(Arena& arena, const std::vector<MatrixSource>& parts, std::vector<float> bias = {},
         std::optional<Format> rounding = {});
  // Keeps quantised rows narrow. Unless `exact`, they are multiplied in integers if their scheme suits that.
  Matrix(Arena& arena, NarrowScheme scheme, const std::vector<NarrowRow>& rows, std::vector<float> bias, bool exact);
  // Stacks matrices that differ in their formats, and so are a product each.
  explicit Matrix(const std::vector<Matrix>& parts);

  Index outputs() const { return outputs_; }
  Format format() const { return format_; }
  Index inputs() const { return inputs_; }
  Index bytes() const;

  // Widens one output's weights, so that a tied head doubles as the embedding table.
  void read_row(Index output, float* target) const;

  // The matrices of a stack, or else this one alone.
  std::span<const Matrix> parts() const { return stacked_.empty() ? std::span(this, 1) : std::span(stacked_); }
  // Of a part. Unless this is empty, its product takes a row's inputs in this order.
  std::span<const std::int32_t> input_order() const;
  // Of a part.
  Product product(const float* input, Index input_stride, Index rows, float* output, Index output_stride) const;

 private:
  void keep_bias(std::vector<float> bias);
  char* first_word(Index output) const;
  void pack(const MatrixSource& part, Index first_output);

  Index outputs_ = 0;
  Index inputs_;
  Index panel_bytes_ = 0;
  Format format_ = Format::float32;
  std::shared_ptr<char> data_;
  std::vector<float> bias_;
  std::optional<IntegerWeights> integers_;
  std::shared_ptr<NarrowPacking> narrow_;
  std::vector<Matrix> stacked_;
};

// An RMS norm, or with a bias a layer norm.
struct Norm {
  std::vector<float> weight;
  float epsilon;
  std::vector<float> bias;
};

// What a kind of layer does in attention.
struct AttentionStyle {
  std::vector<float> frequencies;       // one for each pair that RoPE turns
  std::vector<float> long_frequencies;  // for the spans that ask for them
  std::vector<std::int32_t> axes;       // for each pair, which of a token's rotary positions turns it
  float amplitude;
  float scale;
  Index window;
  float cap;
  bool looks_ahead;  // in a bidirectional span
  float query_growth;
  Index growth_length;
};

// For each query head, a score that takes its share of the softmax and has no value.
struct Sinks {
  std::vector<float> scores;
};

}  // namespace lorakit
