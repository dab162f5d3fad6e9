// What an adapter changes, site by site. A site is the number that the caller gives a projection, an
// embedding or a norm.
#pragma once

#include <optional>
#include <unordered_map>

#include "weights.h"

namespace lorakit {

// One module's LoRA pair. A fused projection holds several modules, each from its own first output on.
struct LoraSource {
  MatrixSource down;
  MatrixSource up;
  Index first_output;
  float scale;
};

struct ReplacementSource {
  std::vector<std::int32_t> indices;
  MatrixSource rows;
  std::vector<float> bias;
};

struct UpdateSource {
  Index site;
  std::vector<LoraSource> pairs;
  std::optional<ReplacementSource> replacement;
  std::vector<float> gain, shift, norm;
};

struct LoraUp {
  Matrix matrix;
  Index first_rank;
  Index first_output;
  float scale;

  // Adds this module's part of an update to `output`, from the `ranks` of all the modules.
  Product product(const float* ranks, Index ranks_stride, Index rows, float* output, Index output_stride,
                  float weight) const;
};

// The modules of a projection share their input, so one product serves all their downs. At an
// embedding there is one pair, and its down is a table with a row for each token.
struct Lora {
  Matrix down;
  std::vector<LoraUp> ups;

  Index rank() const { return ups.back().first_rank + ups.back().matrix.inputs(); }
};

// Rows that stand in for the base's at these ascending indices, or that extend them.
struct Replacement {
  std::vector<std::int32_t> indices;
  Matrix rows;

  // Puts the outputs of `rows` in their places in one row of a projection's.
  void scatter(const float* values, float* output) const;
};

// Applied in this order. Each part may be absent.
struct Update {
  std::optional<Replacement> replacement;
  std::optional<Lora> lora;
  std::vector<float> gain, shift;  // output = output * gain + shift
  std::vector<float> norm;         // at a norm, the weight to use instead

  void apply_gain(float* output) const;
};

// What an update asks of the projection at its site.
struct UpdateShape {
  Index site;
  Index inputs = 0;   // 0 if any number will do, and -1 if none will
  Index outputs = 0;  // at least
  Index widest = 0;   // of its ranks and its replaced rows

  bool fits(Index matrix_inputs, Index matrix_outputs) const {
    return (inputs == 0 || inputs == matrix_inputs) && outputs <= matrix_outputs;
  }
};

class Adapter {
 public:
  explicit Adapter(const std::vector<UpdateSource>& sources);

  const Update* find(Index site) const;
  // Of its updates at `count` neighbouring sites. Reading them is much quicker than finding each update.
  std::span<const UpdateShape> shapes(Index first_site, Index count) const;
  Index bytes() const { return bytes_; }

 private:
  std::unordered_map<Index, Update> sites_;
  std::vector<UpdateShape> shapes_;  // in the order of their sites
  Index bytes_ = 0;
};

// A row uses a list of these: none for the base model, one for an adapter, several for a blend.
struct Term {
  std::shared_ptr<const Adapter> adapter;
  float weight;

  bool operator==(const Term&) const = default;
};

}  // namespace lorakit
