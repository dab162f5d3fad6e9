// RoPE, and the writing of keys and values to the paged cache.
#pragma once

#include "vector.h"

namespace lorakit {
namespace {

template <Format format>
constexpr Index kValuePanelBytes = kBlockTokens * kPanelWidth * (format == Format::float32 ? 4 : 2);

template <Format format>
LORAKIT_INLINE void put(char* panel, Index output, Index input, float value) {
  if constexpr (format == Format::float32) {
    reinterpret_cast<float*>(panel)[input * kPanelWidth + output] = value;
  } else {
    const Index place = input / 2 * 2 * kPanelWidth + 2 * output + input % 2;
    reinterpret_cast<std::uint16_t*>(panel)[place] = to_bfloat16(value);
  }
}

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

template <Format format>
void store_as(const HeadCache& cache, const CacheEntry& entry) {
  char* keys = cache.keys + entry.block * cache.block_bytes;
  char* values = cache.values + entry.block * cache.block_bytes;
  const std::size_t size = cache.head_size, offset = entry.offset;
  rotate(entry.key, entry.rotation, size, [&](std::size_t i, float key) { put<format>(keys, offset, i, key); });
  for (std::size_t i = 0; i < size; ++i) {
    put<format>(values + i / kPanelWidth * kValuePanelBytes<format>, i % kPanelWidth, offset, entry.value[i]);
  }
}

void store(const HeadCache& cache, const CacheEntry& entry) {
  if (cache.format == Format::float32) return store_as<Format::float32>(cache, entry);
  store_as<Format::bfloat16>(cache, entry);
}

}  // namespace
}  // namespace lorakit
