// The codes of a quantised matrix, between the caller's rows and an output's place in a panel.
#pragma once

#include <array>
#include <vector>

#include "../check.h"
#include "layout.h"

namespace lorakit {

// One output's weights in the caller's memory.
struct NarrowRow {
  const std::uint8_t* codes;
  const float* scales;
  const std::uint8_t* zeros;  // only in the affine formats
};

// What all the rows of a quantised matrix have in common.
struct NarrowScheme {
  Format format;
  Index inputs;
  Index group_size;
  std::vector<float> codebook;
  std::vector<std::int32_t> order;  // with act-order, the model's input for each stored one
  HalfType rounded_to;

  Index groups() const { return divide_up(inputs, group_size); }
  Index row_bytes() const { return divide_up(inputs * code_bits(format), 8); }
  void check() const;
};

// What each stored code stands for, before any zero point and scale.
using CodeValues = std::array<float, 256>;
CodeValues values_of(const NarrowScheme& scheme);

// Gives `count` stored codes of a caller's row, a byte each, from an even input on.
void read_source_codes(Format format, const std::uint8_t* row, Index first, Index count, std::uint8_t* codes);

// Raises float8 codes by as many octaves as the largest has room for, and gives their number. No bit is lost.
int raise_float8(std::uint8_t* codes, Index count);

// Both move whole groups. `words` is the output's first word of the first.
void write_codes(Format format, const std::uint8_t* codes, Index groups, char* words);
void read_codes(Format format, const char* words, Index groups, std::uint8_t* codes);

}  // namespace lorakit
