// The weights of the three kinds of recurrent layer. backends/recurrence.py says what each computes.
#pragma once

#include <vector>

#include "../check.h"

namespace lorakit {

struct Convolution {
  std::vector<float> weight;  // [taps, channels]
  std::vector<float> bias;
  Index site;

  Index channels() const { return std::ssize(bias); }
  Index taps() const { return std::ssize(weight) / channels(); }
  Index state_floats() const { return std::ssize(weight) - channels(); }
};

struct Heads {
  Index count;
  Index key_heads;
  Index key_size;
  Index value_size;

  Index key_width() const { return key_heads * key_size; }
  Index value_width() const { return count * value_size; }
};

struct GatedNorm {
  std::vector<float> weight;
  float epsilon;
  Index site;
};

// Where each part of a row begins. Queries, keys and values count from the first convolved column.
struct RowLayout {
  Index width = 0;
  Index convolved = 0;
  Index queries = 0;
  Index keys = 0;
  Index values = 0;
  Index gate = 0;
  Index strengths = 0;
  Index steps = 0;
};

// Each of the three functions that make one checks that its sizes agree.
struct Recurrence {
  enum class Kind { short_convolution, delta_net, mamba2 };

  static Recurrence short_convolution(Convolution convolution);
  static Recurrence delta_net(Convolution convolution, Heads heads, std::vector<float> rates,
                              std::vector<float> step_bias, GatedNorm norm);
  static Recurrence mamba2(Convolution convolution, Heads heads, std::vector<float> rates, std::vector<float> step_bias,
                           GatedNorm norm, std::vector<float> skip, float least_step, float most_step);

  // A slot has the heads' matrices first, which keeps them on whole lines, and then the convolution's inputs.
  Index matrix_floats() const { return heads.value_width() * heads.key_size; }
  Index state_floats() const { return matrix_floats() + convolution.state_floats(); }

  Kind kind;
  Convolution convolution;
  RowLayout layout{};
  Heads heads{};
  std::vector<float> rates{}, step_bias{}, skip{};
  GatedNorm norm{};
  float least_step = 0;
  float most_step = 0;
};

}  // namespace lorakit
