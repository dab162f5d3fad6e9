// The experts of one layer, and how a row chooses among them.
#pragma once

#include "../weights.h"

namespace lorakit {

// backends/protocol.py explains these.
struct ExpertsStyle {
  Index active;
  Activation activation;
  bool scores_by_sigmoid;
  bool normalizes;
  std::vector<float> choice_bias;  // may be empty, as may the next
  std::vector<float> scales;
  bool is_interleaved;
  std::optional<std::pair<float, float>> clamp;  // limit and alpha
};

// One of a row's experts.
struct Choice {
  Index expert;
  float weight;
};

// An expert's two products. They are also the offsets of its two sites.
enum Projection { kGateUp, kDown };
constexpr Index kProjections = 2;

class Experts {
 public:
  using Pair = std::pair<std::shared_ptr<const Matrix>, std::shared_ptr<const Matrix>>;

  // What a projection needs beside its input and its output, for whichever expert needs most.
  struct Needs {
    Index prepared_floats = 0;  // for each row: its inputs, reordered and rounded
    Index widened_floats = 0;   // for each thread
  };

  Experts(std::vector<Pair> matrices, ExpertsStyle style);

  Index count() const { return std::ssize(matrices_); }
  Index active() const { return style_.active; }
  Index inputs(Projection projection) const { return matrix(0, projection).inputs(); }
  Index outputs(Projection projection) const { return matrix(0, projection).outputs(); }
  const Needs& needs(Projection projection) const { return needs_[projection]; }
  const Matrix& matrix(Index expert, Projection projection) const {
    return projection == kGateUp ? *matrices_[expert].first : *matrices_[expert].second;
  }

  // Writes `active` different experts, the best first, whatever the logits hold.
  void route(const float* logits, Choice* choices) const;
  // From one row's gates and ups to the inputs of its down. `scratch` is as wide as the first.
  void activate(const Kernels& kernels, const float* gates_and_ups, float* output, float* scratch) const;

 private:
  void choose(const float* logits, Choice* choices) const;

  std::vector<Pair> matrices_;
  ExpertsStyle style_;
  Needs needs_[kProjections];
};

float sigmoid(float x);

}  // namespace lorakit
