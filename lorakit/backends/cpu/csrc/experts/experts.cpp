#include "experts.h"

#include <algorithm>
#include <cmath>

#include "../products.h"

namespace lorakit {
namespace {

// As in LFM2, the one family whose scores are sigmoids.
constexpr float kSigmoidSumEpsilon = 1e-6f;

void make_room(Experts::Needs& needs, const Matrix& matrix) {
  Index prepared = 0;
  for (const Matrix& part : matrix.parts()) {
    const Product row = part.product(nullptr, 0, 1, nullptr, 0);
    if (!part.input_order().empty()) prepared += padded_stride(part.inputs());
    if (is_integer(row)) prepared += rounded_floats(row);
    needs.widened_floats = std::max(needs.widened_floats, widened_floats(row));
  }
  needs.prepared_floats = std::max(needs.prepared_floats, prepared);
}

}  // namespace

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

Experts::Experts(std::vector<Pair> matrices, ExpertsStyle style)
    : matrices_(std::move(matrices)), style_(std::move(style)) {
  require(active() >= 1 && active() <= count(), "a row must take at least one expert, and at most all");
  for (const std::vector<float>* vector : {&style_.choice_bias, &style_.scales})
    require(vector->empty() || std::ssize(*vector) == count(), "a vector does not have a value for each expert");
  require(!style_.clamp || (style_.clamp->first > 0 && style_.clamp->second > 0), "a clamp must be positive");
  for (const auto& [gate_up, down] : matrices_) {
    require(gate_up && down, "an expert needs two matrices");
    require(gate_up->outputs() == 2 * down->inputs() && gate_up->inputs() == down->outputs(),
            "an expert's two matrices do not match");
    require(gate_up->outputs() == outputs(kGateUp) && gate_up->inputs() == inputs(kGateUp),
            "the experts differ in shape");
    make_room(needs_[kGateUp], *gate_up);
    make_room(needs_[kDown], *down);
  }
}

// An insertion sort that keeps only the best. It leaves each one's merit in its weight.
void Experts::choose(const float* logits, Choice* choices) const {
  float peak = 0, total = 0;
  const bool is_biased = !style_.choice_bias.empty();
  if (is_biased && !style_.scores_by_sigmoid) {
    peak = *std::max_element(logits, logits + count());
    for (Index expert = 0; expert < count(); ++expert) total += std::exp(logits[expert] - peak);
  }
  for (Index expert = 0; expert < count(); ++expert) {
    float merit = logits[expert];
    if (is_biased) {
      const float score = style_.scores_by_sigmoid ? sigmoid(merit) : std::exp(merit - peak) / total;
      merit = score + style_.choice_bias[expert];
    }
    Index place = std::min(expert, active());
    for (; place > 0 && merit > choices[place - 1].weight; --place) {
      if (place < active()) choices[place] = choices[place - 1];
    }
    if (place < active()) choices[place] = {expert, merit};
  }
}

void Experts::route(const float* logits, Choice* choices) const {
  choose(logits, choices);
  const std::span<const float> all(logits, count());
  const std::span<Choice> chosen(choices, active());
  const float peak = std::ranges::max(all);
  float total = 0;
  for (Choice& choice : chosen) {
    const float logit = logits[choice.expert];
    choice.weight = style_.scores_by_sigmoid ? sigmoid(logit) : std::exp(logit - peak);
    total += choice.weight;
  }
  if (style_.scores_by_sigmoid) {
    total = style_.normalizes ? total + kSigmoidSumEpsilon : 1;
  } else if (!style_.normalizes) {
    total = 0;
    for (float logit : all) total += std::exp(logit - peak);
  }
  // A NaN loses every comparison. It must spoil its row, or the row would quietly take other experts.
  if (std::ranges::any_of(all, [](float logit) { return std::isnan(logit); })) total = NAN;
  for (Choice& choice : chosen) {
    choice.weight /= total;
    if (!style_.scales.empty()) choice.weight *= style_.scales[choice.expert];
  }
}

void Experts::activate(const Kernels& kernels, const float* gates_and_ups, float* output, float* scratch) const {
  const Index width = inputs(kDown);
  if (!style_.is_interleaved && !style_.clamp)
    return kernels.activate(style_.activation, gates_and_ups, gates_and_ups + width, output, width);
  float* gates = scratch;
  float* ups = scratch + width;
  if (style_.is_interleaved) {
    for (Index i = 0; i < width; ++i) {
      gates[i] = gates_and_ups[2 * i];
      ups[i] = gates_and_ups[2 * i + 1];
    }
  } else {
    std::copy_n(gates_and_ups, 2 * width, scratch);
  }
  if (!style_.clamp) return kernels.activate(style_.activation, gates, ups, output, width);
  // x * sigmoid(alpha * x) is silu(alpha * x) / alpha.
  const auto [limit, alpha] = *style_.clamp;
  for (Index i = 0; i < width; ++i) {
    gates[i] = alpha * std::min(gates[i], limit);
    ups[i] = (std::min(std::max(ups[i], -limit), limit) + 1) / alpha;
  }
  kernels.activate(Activation::silu, gates, ups, output, width);
}

}  // namespace lorakit
