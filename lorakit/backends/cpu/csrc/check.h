// Argument checks and whole-number arithmetic for the code around the kernels.
#pragma once

#include <stdexcept>

#include "kernels.h"

namespace lorakit {

// Becomes a ValueError in Python.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline Index checked_product(Index a, Index b) {
  Index product;
  require(!__builtin_mul_overflow(a, b, &product) && product < Index{1} << 56, "a size is too large");
  return product;
}

constexpr Index divide_up(Index count, Index unit) { return (count + unit - 1) / unit; }
constexpr Index round_up(Index count, Index unit) { return divide_up(count, unit) * unit; }
constexpr bool is_integer(const Product& product) { return product.integers.run_inputs > 0; }
constexpr bool is_exact_narrow(const Product& product) { return product.narrow.group_size > 0; }
constexpr Index element_bytes(Format format) { return format == Format::float32 ? 4 : 2; }

}  // namespace lorakit
