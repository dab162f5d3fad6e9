#include "recurrence.h"

#include <limits>
#include <utility>

namespace lorakit {
namespace {

Recurrence with_convolution(Recurrence::Kind kind, Convolution convolution) {
  require(!convolution.bias.empty() && !convolution.weight.empty() &&
              convolution.weight.size() % convolution.bias.size() == 0,
          "a convolution needs a bias and the same number of taps for each channel");
  return {.kind = kind, .convolution = std::move(convolution)};
}

Recurrence with_scan(Recurrence::Kind kind, Convolution convolution, Heads heads, std::vector<float> rates,
                     std::vector<float> step_bias, GatedNorm norm) {
  Recurrence layer = with_convolution(kind, std::move(convolution));
  require(heads.count > 0 && heads.key_heads > 0 && heads.key_size > 0 && heads.value_size > 0,
          "the sizes of a scan must be positive");
  require(heads.count % heads.key_heads == 0, "the heads must be a multiple of the key heads");
  checked_product(checked_product(heads.count, heads.value_size), heads.key_size);
  require(layer.convolution.channels() == 2 * heads.key_width() + heads.value_width(),
          "the convolution does not match the heads");
  require(std::ssize(rates) == heads.count && std::ssize(step_bias) == heads.count,
          "each head needs a rate and a bias for its step");
  layer.heads = heads;
  layer.rates = std::move(rates);
  layer.step_bias = std::move(step_bias);
  layer.norm = std::move(norm);
  return layer;
}

}  // namespace

Recurrence Recurrence::short_convolution(Convolution convolution) {
  Recurrence layer = with_convolution(Kind::short_convolution, std::move(convolution));
  const Index channels = layer.convolution.channels();
  layer.layout = {.width = 3 * channels, .convolved = 2 * channels, .gate = channels};
  return layer;
}

Recurrence Recurrence::delta_net(Convolution convolution, Heads heads, std::vector<float> rates,
                                 std::vector<float> step_bias, GatedNorm norm) {
  Recurrence layer = with_scan(Kind::delta_net, std::move(convolution), heads, std::move(rates), std::move(step_bias),
                               std::move(norm));
  require(std::ssize(layer.norm.weight) == heads.value_size, "the norm does not match a head");
  layer.skip.assign(heads.count, 0);
  layer.most_step = std::numeric_limits<float>::infinity();
  RowLayout& layout = layer.layout;
  layout.keys = heads.key_width();
  layout.values = 2 * heads.key_width();
  layout.gate = layer.convolution.channels();
  layout.strengths = layout.gate + heads.value_width();
  layout.steps = layout.strengths + heads.count;
  layout.width = layout.steps + heads.count;
  return layer;
}

Recurrence Recurrence::mamba2(Convolution convolution, Heads heads, std::vector<float> rates,
                              std::vector<float> step_bias, GatedNorm norm, std::vector<float> skip, float least_step,
                              float most_step) {
  Recurrence layer =
      with_scan(Kind::mamba2, std::move(convolution), heads, std::move(rates), std::move(step_bias), std::move(norm));
  require(std::ssize(layer.norm.weight) == heads.value_width(), "the norm does not match the heads");
  require(std::ssize(skip) == heads.count, "each head needs a factor for its skip");
  layer.skip = std::move(skip);
  layer.least_step = least_step;
  layer.most_step = most_step;
  RowLayout& layout = layer.layout;
  layout.convolved = heads.value_width();
  layout.keys = heads.value_width();
  layout.queries = layout.keys + heads.key_width();
  layout.steps = layout.convolved + layer.convolution.channels();
  layout.width = layout.steps + heads.count;
  return layer;
}

}  // namespace lorakit
