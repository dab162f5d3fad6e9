// Rounds a product's inputs to int16, run by run.
#pragma once

#include "shorts.h"

namespace lorakit {
namespace {

// Rounding moves each input by a half at most, and so the norm by 8. The rest of the margin is for float32's error.
constexpr float kInputNorm = kLargestInputNorm - 32;
constexpr float kLargestInput = 32766;
// Keeps the reciprocal of a run's largest input finite.
constexpr float kLeastPeak = 0x1p-100f;

LORAKIT_INLINE void round_run(const float* inputs, const float* factors, Index count, InputRun& run) {
  const auto higher = [](auto a, auto b) { return a > b ? a : b; };
  const Index vectors = parts_of(count, kGroupInputs) * kGroupInputs / kLanes;
  Floats values[kLongestRun / kLanes];
  // Two chains of each kind, since one would wait for itself.
  Floats peaks[2] = {splat(kLeastPeak), splat(kLeastPeak)};
  for (Index pair = 0; pair < vectors; pair += 2) {
    LORAKIT_UNROLL
    for (int chain = 0; chain < 2; ++chain) {
      const Index first = (pair + chain) * kLanes;
      const Floats value = load_part(inputs + first, count - first) * load(factors + first);
      values[pair + chain] = value;
      peaks[chain] = higher((Floats)((Words)value & 0x7fffffffu), peaks[chain]);
    }
  }
  // As shares of the peak, the squares neither overflow nor vanish.
  const float peak = fold(higher(peaks[0], peaks[1]), higher);
  const float reciprocal = 1 / peak;
  Floats squares[2] = {};
  for (Index pair = 0; pair < vectors; pair += 2) {
    LORAKIT_UNROLL
    for (int chain = 0; chain < 2; ++chain) {
      const Floats share = values[pair + chain] * reciprocal;
      squares[chain] = multiply_add(share, share, squares[chain]);
    }
  }
  // An input that is not finite makes the norm NaN. So are then the scale, and every output of this row.
  const float norm = __builtin_sqrtf(lane_sum(squares[0] + squares[1]));
  run.scale = peak * higher(1 / kLargestInput, norm / kInputNorm);
  const float factor = 1 / run.scale;
  for (Index vector = 0; vector < vectors; ++vector) save_shorts(run.values + vector * kLanes, values[vector] * factor);
}

void round_row(const Product& product, Index row, InputRun* runs, Index stride) {
  const float* inputs = product.input + row * product.input_stride;
  const IntegerParts& parts = product.integers;
  for (Index first = 0; first < product.depth; first += parts.run_inputs, runs += stride) {
    round_run(inputs + first, parts.input_factors + first, smaller(parts.run_inputs, product.depth - first), *runs);
  }
}

}  // namespace
}  // namespace lorakit
