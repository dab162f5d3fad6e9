#include "codes.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace lorakit {
namespace {

// A quarter of a group gives one pair to each step.
constexpr Index kQuarter = kGroupInputs / 4;

// The parts of a stored float8.
constexpr int kFraction = 0x07;
constexpr int kSign = 0x08;
constexpr int kOctave = 0x10;
constexpr int kLargestFloat8 = 0xf6;

float float8_value(int code) {
  if ((code & ~kSign) > kLargestFloat8) return NAN;
  const int exponent = code / kOctave;
  const int significand = (code & kFraction) + (exponent ? 8 : 0);
  const float size = std::ldexp(float(significand), std::max(exponent, 1) - 10);
  return code & kSign ? -size : size;
}

std::uint8_t raised(int code, int octaves) {
  if (code >= kOctave) return code + octaves * kOctave;
  int significand = code & kFraction;
  if (significand == 0) return code;
  // A subnormal number has the exponent 1, without the leading bit.
  for (; octaves > 0 && significand < 8; --octaves) significand *= 2;
  const int exponent = significand < 8 ? 0 : 1 + octaves;
  return exponent * kOctave | (code & kSign) | (significand & kFraction);
}

// Calls body(quarter, lowest bit) for the quarters of a group that a line's int16 hold.
template <int Bits>
void for_each_quarter(Index line, auto body) {
  for (int field = 0; field < 16 / Bits; ++field) body(field * (Bits / 4) + line, field * Bits);
}

template <int Bits>
void write_group(const std::uint8_t* codes, char* words) {
  constexpr Index kLines = Bits / 4;
  for (Index line = 0; line < kLines; ++line) {
    std::uint16_t stored[kQuarter] = {};
    for_each_quarter<Bits>(line, [&](Index quarter, int shift) {
#pragma omp simd
      for (Index i = 0; i < kQuarter; ++i) stored[i] |= codes[quarter * kQuarter + i] << shift;
    });
    for (Index step = 0; step < kGroupSteps; ++step)
      std::memcpy(words + (step * kLines + line) * kLineBytes, stored + 2 * step, 4);
  }
}

template <int Bits>
void read_group(const char* words, std::uint8_t* codes) {
  constexpr Index kLines = Bits / 4;
  for (Index line = 0; line < kLines; ++line) {
    std::uint16_t stored[kQuarter];
    for (Index step = 0; step < kGroupSteps; ++step)
      std::memcpy(stored + 2 * step, words + (step * kLines + line) * kLineBytes, 4);
    for_each_quarter<Bits>(line, [&](Index quarter, int shift) {
#pragma omp simd
      for (Index i = 0; i < kQuarter; ++i) codes[quarter * kQuarter + i] = stored[i] >> shift & ((1 << Bits) - 1);
    });
  }
}

}  // namespace

void NarrowScheme::check() const {
  require(inputs > 0 && inputs <= INT32_MAX, "the number of inputs is out of range");
  require(group_size > 0 && group_size <= inputs, "the size of a group is out of range");
  require(codebook.size() == (format == Format::codebook ? 16 : 0),
          "a codebook has 16 values, and only its format has one");
  for (float value : codebook) require(std::isfinite(value), "a codebook's values must be finite");
  require(order.empty() || std::ssize(order) == inputs, "the order does not match the inputs");
  std::vector<bool> is_taken(order.size());
  for (Index input : order) {
    require(input >= 0 && input < inputs && !is_taken[input], "the order must name each input once");
    is_taken[input] = true;
  }
}

CodeValues values_of(const NarrowScheme& scheme) {
  CodeValues values{};
  std::ranges::copy(scheme.codebook, values.begin());
  for (int code = 0; code < std::ssize(values); ++code) {
    if (is_affine(scheme.format)) values[code] = code;
    if (scheme.format == Format::float8) values[code] = float8_value(code);
  }
  return values;
}

void read_source_codes(Format format, const std::uint8_t* row, Index first, Index count, std::uint8_t* codes) {
  if (format == Format::affine8) {
    std::copy_n(row + first, count, codes);
  } else if (format == Format::float8) {
#pragma omp simd
    for (Index i = 0; i < count; ++i) {
      const std::uint8_t code = row[first + i];
      codes[i] = (code & 0x78) << 1 | (code >> 4 & kSign) | (code & kFraction);
    }
  } else {
    const std::uint8_t* pairs = row + first / 2;
#pragma omp simd
    for (Index i = 0; i < count / 2; ++i) {
      codes[2 * i] = pairs[i] & 15;
      codes[2 * i + 1] = pairs[i] >> 4;
    }
    if (count % 2) codes[count - 1] = pairs[count / 2] & 15;
  }
}

int raise_float8(std::uint8_t* codes, Index count) {
  std::uint8_t largest = 0;
  for (Index i = 0; i < count; ++i) largest = std::max<std::uint8_t>(largest, codes[i] & ~kSign);
  const int octaves = std::max(kLargestFloat8 - largest, 0) / kOctave;
  if (octaves == 0) return 0;
  for (Index i = 0; i < count; ++i) codes[i] = raised(codes[i], octaves);
  return octaves;
}

void write_codes(Format format, const std::uint8_t* codes, Index groups, char* words) {
  for (Index group = 0; group < groups; ++group, codes += kGroupInputs, words += group_bytes(format)) {
    if (code_bits(format) == 4) {
      write_group<4>(codes, words);
    } else {
      write_group<8>(codes, words);
    }
  }
}

void read_codes(Format format, const char* words, Index groups, std::uint8_t* codes) {
  for (Index group = 0; group < groups; ++group, codes += kGroupInputs, words += group_bytes(format)) {
    if (code_bits(format) == 4) {
      read_group<4>(words, codes);
    } else {
      read_group<8>(words, codes);
    }
  }
}

}  // namespace lorakit
