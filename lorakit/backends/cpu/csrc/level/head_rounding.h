// Rounds a query, a key or a value to int16, as shares of its L2 norm.
#pragma once

#include "shorts.h"

namespace lorakit {
namespace {

// What the norm becomes. It is under 32,767 by more than any rounding adds.
constexpr float kFullScale = 32700;
// Added to a scale before dividing by it, so that zeros stay zeros.
constexpr float kLeastScale = 1e-30f;

// It is not finite if an element is not.
float l2_norm(const float* head, Index size) {
  Floats squares{};
  for (Index i = 0; i < size; i += kLanes) {
    const Floats part = load_part(head + i, size - i);
    squares = multiply_add(part, part, squares);
  }
  const float sum = lane_sum(squares);
  if (sum > 1e-30f && sum < 1e30f) return __builtin_sqrtf(sum);
  // Squares may have overflowed or vanished, which in float64 they cannot.
  double wide_sum = 0;
  for (Index i = 0; i < size; ++i) wide_sum += double(head[i]) * head[i];
  return __builtin_sqrt(wide_sum);
}

LORAKIT_INLINE float round_up_to_bfloat16(float scale) {
  if (scale != scale) return scale;  // whose bits could carry into the sign
  const std::uint32_t bits = (load<std::uint32_t>(&scale) + 0xffff) & 0xffff0000u;
  return load<float>(&bits);
}

// Integers take the place of the floats that they are made from. All access to them is by `load` and `save_shorts`.
LORAKIT_INLINE std::int16_t* as_shorts(float* place) { return reinterpret_cast<std::int16_t*>(place); }

// `scale` is at least the head's norm. The integers are padded with zeros to a whole vector, and may replace the head.
void round_head(const float* head, Index size, float scale, float* target) {
  const Floats factor = splat(kFullScale / (scale + kLeastScale));
  for (Index i = 0; i < size; i += kLanes) save_shorts(as_shorts(target) + i, load_part(head + i, size - i) * factor);
}

}  // namespace
}  // namespace lorakit
