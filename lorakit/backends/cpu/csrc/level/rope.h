// Turns a query or a key by its position.
#pragma once

#include "vector.h"

namespace lorakit {
namespace {

// RoPE as transformers applies it: element i turns with element i + pairs.
template <class Write>
LORAKIT_INLINE void rotate(const float* head, Rotation rotation, Index size, Write write) {
  const auto [values, pairs] = rotation;
  for (Index i = 0; i < pairs; ++i) {
    const float cosine = values[i], sine = values[pairs + i];
    write(i, head[i] * cosine - head[pairs + i] * sine);
    write(pairs + i, head[pairs + i] * cosine + head[i] * sine);
  }
  for (Index i = 2 * pairs; i < size; ++i) write(i, head[i]);
}

}  // namespace
}  // namespace lorakit
