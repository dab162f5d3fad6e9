// Operations on one row at a time.
#pragma once

#include "vector.h"

namespace lorakit {
namespace {

void add(float* row, const float* update, float scale, Index width) {
  for (Index i = 0; i < width; ++i) row[i] += scale * update[i];
}

// The sigmoid and tanh are built on this, which cannot overflow.
LORAKIT_INLINE Floats exponential_of_minus_size(Floats x) {
  Floats values[] = {(Floats)((Words)x | 0x80000000u)};
  exponentiate(values);
  return values[0];
}

void rescale(float* row, float scale, float cap, Index width) {
  for (Index i = 0; i < width; i += kLanes) {
    Floats x = load_part(row + i, width - i) * scale;
    if (cap != 0) {
      const Floats decay = exponential_of_minus_size(x * (2 / cap));
      x = (x < Floats{} ? decay - 1 : 1 - decay) / (1 + decay) * cap;
    }
    save_part(row + i, x, width - i);
  }
}

void normalize(const float* row, const float* weight, float epsilon, float* output, Index width) {
  Floats squares{};
  for (Index i = 0; i < width; i += kLanes) {
    const Floats value = load_part(row + i, width - i);
    squares = multiply_add(value, value, squares);
  }
  const float factor = 1 / __builtin_sqrtf(lane_sum(squares) / width + epsilon);
  for (Index i = 0; i < width; ++i) output[i] = row[i] * factor * weight[i];
}

// Both activations are x times a sigmoid: GELU's (1 + tanh(z)) / 2 is the sigmoid of 2z.
void activate(Activation activation, const float* gate, const float* up, float* output, Index width) {
  for (Index i = 0; i < width; i += kLanes) {
    const Floats x = load_part(gate + i, width - i);
    const Floats argument = activation == Activation::silu ? x : 1.59576912f * (x + 0.044715f * x * x * x);
    const Floats decay = exponential_of_minus_size(argument);
    const Floats sigmoid = (x < Floats{} ? decay : splat(1)) / (decay + 1);
    save_part(output + i, x * sigmoid * load_part(up + i, width - i), width - i);
  }
}

// How many vectors of scores go side by side. A row is padded to a multiple of them.
constexpr int kSoftenedTogether = 4;

constexpr Index padded(Index length) {
  return parts_of(length, kSoftenedTogether * kLanes) * kSoftenedTogether * kLanes;
}

// Turns the scores from `first` to `end` into unnormalised weights, zeroes the rest, and gives their sum.
template <Format format>
float soften(float* scores, Index first, Index end, Index width) {
  const float lowest = -__builtin_inff();
  const auto higher = [](auto a, auto b) { return a > b ? a : b; };
  for (Index i = 0; i < first; ++i) scores[i] = lowest;
  for (Index i = end; i < width; ++i) scores[i] = lowest;
  Floats high = splat(lowest), sum{};
  for (Index i = 0; i < width; i += kSoftenedTogether * kLanes) {
    Floats own = load(scores + i);
    LORAKIT_UNROLL
    for (int vector = 1; vector < kSoftenedTogether; ++vector) own = higher(own, load(scores + i + vector * kLanes));
    high = higher(high, own);
  }
  const float highest = fold(high, higher);
  for (Index i = 0; i < width; i += kSoftenedTogether * kLanes) {
    Floats weights[kSoftenedTogether];
    LORAKIT_UNROLL
    for (int vector = 0; vector < kSoftenedTogether; ++vector)
      weights[vector] = load(scores + i + vector * kLanes) - highest;
    exponentiate(weights);
    LORAKIT_UNROLL
    for (int vector = 0; vector < kSoftenedTogether; ++vector) {
      save(scores + i + vector * kLanes, weights[vector]);
      sum += weights[vector];
    }
  }
  return lane_sum(sum);
}

}  // namespace
}  // namespace lorakit
