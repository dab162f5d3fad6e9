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
};

// The modules of a projection share their input, so one product serves all their downs. At an
// embedding there is one pair, and its down is a table with a row for each token.
struct Lora {
  Matrix down;
  std::vector<LoraUp> ups;
};

// Rows that stand in for the base's at these ascending indices, or that extend them.
struct Replacement {
  std::vector<std::int32_t> indices;
  Matrix rows;
};

// Applied in this order. Each part may be absent.
struct Update {
  std::optional<Replacement> replacement;
  std::optional<Lora> lora;
  std::vector<float> gain, shift;  // output = output * gain + shift
  std::vector<float> norm;         // at a norm, the weight to use instead
};

class Adapter {
 public:
  explicit Adapter(const std::vector<UpdateSource>& sources);

  const Update* find(Index site) const;
  Index bytes() const { return bytes_; }

 private:
  std::unordered_map<Index, Update> sites_;
  Index bytes_ = 0;
};

// A row uses a list of these: none for the base model, one for an adapter, several for a blend.
struct Term {
  std::shared_ptr<const Adapter> adapter;
  float weight;

  bool operator==(const Term&) const = default;
};

}  // namespace lorakit
