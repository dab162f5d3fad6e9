// Operations on one row at a time.
#pragma once

#include "vector.h"

namespace lorakit {
namespace {

inline void add(float* row, const float* update, float scale, Index width) {
  for (Index i = 0; i < width; ++i) row[i] += scale * update[i];
}

// The sigmoid and tanh are built on this, which cannot overflow.
LORAKIT_INLINE Floats exponential_of_minus_size(Floats x) {
  Floats values[] = {(Floats)((Words)x | 0x80000000u)};
  exponentiate(values);
  return values[0];
}

inline void rescale(float* row, float scale, float cap, Index width) {
  for (Index i = 0; i < width; i += kLanes) {
    Floats x = load_part(row + i, width - i) * scale;
    if (cap != 0) {
      const Floats decay = exponential_of_minus_size(x * (2 / cap));
      x = (x < Floats{} ? decay - 1 : 1 - decay) / (1 + decay) * cap;
    }
    save_part(row + i, x, width - i);
  }
}

inline void normalize(const float* row, const float* weight, float epsilon, float* output, Index width) {
  Floats squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Floats value = load_part(row + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  const float factor = 1 / __builtin_sqrtf(lane_sum(squares) / width + epsilon);
  for (Index i = 0; i < width; ++i) output[i] = row[i] * factor * weight[i];
}

// Takes the mean off before it squares, since the two would cancel in one sum.
inline void layer_norm(const float* row, const float* weight, const float* bias, float epsilon, float* output,
                       Index width) {
  Floats sum{};
  for (Index i = 0; i < width; i += kLanes) sum += load_part(row + i, width - i);
  const float mean = lane_sum(sum) / width;
  for (Index i = 0; i < width; ++i) output[i] = row[i] - mean;
  normalize(output, weight, epsilon, output, width);
  add(output, bias, 1, width);
}

// Each activation but the plain sigmoid is x times the sigmoid of this. GELU's (1 + tanh(z)) / 2 is the sigmoid of 2z.
LORAKIT_INLINE Floats sigmoid_argument(Activation activation, Floats x) {
  if (activation == Activation::gelu_tanh) return 1.59576912f * (x + 0.044715f * x * x * x);
  return activation == Activation::quick_gelu ? 1.702f * x : x;
}

inline void activate(Activation activation, const float* gate, const float* up, float* output, Index width) {
  for (Index i = 0; i < width; i += kLanes) {
    const Floats x = load_part(gate + i, width - i);
    const Floats decay = exponential_of_minus_size(sigmoid_argument(activation, x));
    const Floats sigmoid = (x < Floats{} ? decay : splat(1)) / (decay + 1);
    const Floats activated = activation == Activation::sigmoid ? sigmoid : x * sigmoid;
    save_part(output + i, up ? activated * load_part(up + i, width - i) : activated, width - i);
  }
}

}  // namespace
}  // namespace lorakit
