// The layout of matrices that came quantised: ../../narrow.py says what their codes mean. The levels include this
// file, so its functions have internal linkage.
//
// A panel has its codes in the groups and steps of integers.h, and its scales in one of two forms.
//
// For integer products, a run's header has the run's float32 scale, and then int16 multipliers. A code stands for an
// int16 level, and a weight widens to level * multiplier / 2^15, rounded. A line holds two multipliers of each output,
// or in the affine formats one multiplier and its zero point's level.
//
// For exact products, the panel is one run. Its header has a line of float32 scales for each of the file's groups, and
// in the affine formats then their zero points, as bytes, four to a line.
#pragma once

#include "../integers.h"

namespace lorakit {

// With 4 bits, a step is one line, and nibble n of each int16 is for the step's pair n. With 8, it is as in int8.
template <>
struct Layout<Format::codebook> {
  static constexpr Index kStepLines = 1;
};
template <>
struct Layout<Format::affine4> {
  static constexpr Index kStepLines = 1;
};
template <>
struct Layout<Format::affine8> {
  static constexpr Index kStepLines = 2;
};

// A byte has the exponent in its high nibble, and the sign and the fraction in its low one, so that its value is the
// product of two look-ups.
template <>
struct Layout<Format::float8> {
  static constexpr Index kStepLines = 2;
};

// The levels of the affine formats are (code - zero) << shift, and those of float8 are its values << shift.
constexpr int kAffine4Shift = 11;
constexpr int kAffine8Shift = 7;
constexpr int kFloat8Shift = 6;

// Sixteen int16, in the form that each kind of shuffle wants. Each is there twice, to fill a vector.
struct LevelTable {
  std::int16_t whole[32];
  std::uint8_t low_bytes[32];
  std::uint8_t high_bytes[32];
};

namespace {

constexpr LevelTable table_of(auto level_of) {
  LevelTable table{};
  for (int place = 0; place < 32; ++place) {
    table.whole[place] = std::int16_t(level_of(place % 16));
    table.low_bytes[place] = table.whole[place] & 255;
    table.high_bytes[place] = table.whole[place] >> 8 & 255;
  }
  return table;
}

constexpr bool is_affine(Format format) { return format == Format::affine4 || format == Format::affine8; }
constexpr int code_bits(Format format) { return format == Format::codebook || format == Format::affine4 ? 4 : 8; }
constexpr Index group_bytes(Format format) { return kGroupInputs * kPanelWidth * code_bits(format) / 8; }

// Where a code is: its word's distance from the output's first word of the group, and its lowest bit there.
struct CodePlace {
  int offset;
  int shift;
};

constexpr CodePlace place_of(int bits, int input) {
  const int step = input / 2 % kGroupSteps;
  const int pair = input / 2 / kGroupSteps;
  const int half = input % 2 * 16;
  if (bits == 4) return {step * int{kLineBytes}, half + pair * 4};
  return {(2 * step + pair % 2) * int{kLineBytes}, half + pair / 2 * 8};
}

// In an exact panel's header, from an output's first word.
constexpr Index zero_offset(Index groups, Index group) { return (groups + group / 4) * kLineBytes + group % 4; }

// To the nearest value of a 16-bit type, and to even on a tie. `Real` is a float or a vector, and `Bits` its like.
template <class Bits, class Real>
inline Real round_weights(Real weights, HalfType type) {
  if (type == HalfType::none) return weights;
  const Bits sign = __builtin_bit_cast(Bits, weights) & 0x80000000u;
  const Bits bits = __builtin_bit_cast(Bits, weights) ^ sign;
  const int dropped = type == HalfType::bfloat16 ? 16 : 13;
  const Bits nearest = (bits + ((1u << (dropped - 1)) - 1) + (bits >> dropped & 1)) >> dropped << dropped;
  Real size = __builtin_bit_cast(Real, nearest);
  if (type == HalfType::float16) {
    // Its subnormal numbers are as far apart as float32's next to a half.
    size = size < 0x1p-14f ? (__builtin_bit_cast(Real, bits) + 0.5f) - 0.5f : size;
    size = size > 65504.0f ? size * __builtin_inff() : size;
  }
  return weights == weights ? __builtin_bit_cast(Real, __builtin_bit_cast(Bits, size) | sign) : weights;
}

}  // namespace
}  // namespace lorakit
