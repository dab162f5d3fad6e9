// Operations on one row at a time.
#pragma once

#include "vector.h"

namespace lorakit {
namespace {

void add(float* row, const float* update, Index width) {
  for (Index i = 0; i < width; ++i) row[i] += update[i];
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

// SiLU of the gate, times `up`. The sigmoid is built on e^-|x|, which cannot overflow.
void activate(const float* gate, const float* up, float* output, Index width) {
  for (Index i = 0; i < width; i += kLanes) {
    const Floats x = load_part(gate + i, width - i);
    const Floats decay = exponential((Floats)((Words)x | 0x80000000u));
    const Floats sigmoid = choose(x < Floats{}, decay, splat(1)) / (decay + 1);
    save_part(output + i, x * sigmoid * load_part(up + i, width - i), width - i);
  }
}

}  // namespace
}  // namespace lorakit
