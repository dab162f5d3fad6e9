// Weights in the layout that the kernels read.
#pragma once

#include <unordered_map>
#include <vector>

#include "memory.h"

namespace lorakit {

// A row-major [outputs, inputs] array that belongs to the caller.
struct MatrixSource {
  const void* data;
  Index outputs;
  Index inputs;
  Format format;
};

class Matrix {
 public:
  // Stacks `parts` along the outputs. `bias` is empty, or has a value for each output.
  Matrix(Arena& arena, const std::vector<MatrixSource>& parts, std::vector<float> bias = {});

  Index outputs() const { return outputs_; }
  Index inputs() const { return inputs_; }
  Index bytes() const { return divide_up(outputs_, kPanelWidth) * panel_bytes_; }

  // Widens one output's weights, so that a tied head doubles as the embedding table.
  void read_row(Index output, float* target) const;

  Product product(const float* input, Index input_stride, Index rows, float* output, Index output_stride) const;

 private:
  char* first_word(Index output) const;
  void pack(const MatrixSource& part, Index first_output);

  Index outputs_ = 0;
  Index inputs_;
  Index panel_bytes_;
  Format format_;
  std::shared_ptr<char> data_;
  std::vector<float> bias_;
};

// One module's LoRA pair. A fused projection holds several modules, each from its own first output on.
struct LoraSource {
  MatrixSource down;
  MatrixSource up;
  Index first_output;
  float scale;
};

struct LoraUp {
  Matrix matrix;
  Index first_rank;
  Index first_output;
  float scale;
};

// What an adapter adds to one projection. Its modules share their input, so one product serves all downs.
struct Lora {
  Matrix down;
  std::vector<LoraUp> ups;
};

class Adapter {
 public:
  // Keyed by site: the number that the caller gives a projection.
  explicit Adapter(const std::vector<std::pair<Index, std::vector<LoraSource>>>& sites);

  const Lora* find(Index site) const;
  Index bytes() const { return bytes_; }

 private:
  std::unordered_map<Index, Lora> sites_;
  Index bytes_ = 0;
};

struct Norm {
  std::vector<float> weight;
  float epsilon;
};

}  // namespace lorakit
