#include "run_codes.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace lorakit {
namespace {

// Even a run of nothing but the largest code is within the norm.
constexpr Index kLargestInt12 = 2047;
static_assert(kLargestInt12 * kLargestInt12 * kLongestRun <= kLargestWeightNorm * kLargestWeightNorm);

constexpr float kLargestInt8 = 127;
// Rounding moves a weight by half its multiplier at most, and so a run's norm by under 3%.
constexpr float kInt8Norm = kLargestWeightNorm / 1.03f;
static_assert(kInt8Norm / kLargestInt8 < 255);

// Keeps the reciprocal of a scale finite.
constexpr float kLeastPeak = 0x1p-100f;

// A quarter of a group gives one pair to each step.
constexpr Index kQuarter = kGroupInputs / 4;

// The stored int16 of one output's group: for each line of a step, a pair for each step.
template <Format format>
struct StoredGroup {
  static constexpr Index kLines = Layout<format>::kStepLines;

  std::int16_t lines[kLines][kQuarter];

  void write(char* words, Index group) const {
    each(group, [&](Index line, Index step, Index at) { std::memcpy(words + at, &lines[line][2 * step], 4); });
  }

  void read(const char* words, Index group) {
    each(group, [&](Index line, Index step, Index at) { std::memcpy(&lines[line][2 * step], words + at, 4); });
  }

  static void each(Index group, auto body) {
    const Index start = kHeaderBytes<format> + group * kGroupBytes<format>;
    for (Index step = 0; step < kGroupSteps; ++step) {
      for (Index line = 0; line < kLines; ++line) body(line, step, start + (step * kLines + line) * kLineBytes);
    }
  }
};

Index multiplier_offset(Index group) { return (1 + group / 4) * kLineBytes + group % 4; }

void write_scale(char* words, float scale) { std::memcpy(words, &scale, sizeof scale); }

// Adding 1.5 * 2^23 leaves the nearest whole number in the low bits.
void round_group(const float* weights, float factor, std::int16_t* codes) {
  for (Index i = 0; i < kGroupInputs; ++i) codes[i] = std::bit_cast<std::int32_t>(weights[i] * factor + 12582912.0f);
}

void encode_int12(const float* weights, Index groups, float peak, char* words) {
  write_scale(words, peak / kLargestInt12);
  for (Index group = 0; group < groups; ++group) {
    std::int16_t codes[kGroupInputs];
    round_group(weights + group * kGroupInputs, kLargestInt12 / peak, codes);
    StoredGroup<Format::int12> stored;
    for (Index line = 0; line < 3; ++line) {
#pragma omp simd
      for (Index i = 0; i < kQuarter; ++i) {
        const int nibble = codes[3 * kQuarter + i] >> (8 - 4 * line) & 15;
        stored.lines[line][i] = codes[line * kQuarter + i] << 4 | nibble;
      }
    }
    stored.write(words, group);
  }
}

void decode_int12(const char* words, Index group, int* codes) {
  StoredGroup<Format::int12> stored;
  stored.read(words, group);
  for (Index i = 0; i < kQuarter; ++i) {
    int nibbles = 0;
    for (Index line = 0; line < 3; ++line) {
      codes[line * kQuarter + i] = stored.lines[line][i] >> 4;
      nibbles = nibbles << 4 | (stored.lines[line][i] & 15);
    }
    codes[3 * kQuarter + i] = std::int16_t(nibbles << 4) >> 4;
  }
}

// As a multiple of the peak, so that no square overflows or vanishes.
float relative_norm(const float* weights, Index count, float peak) {
  const float reciprocal = 1 / peak;
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (Index i = 0; i < count; ++i) squares += (weights[i] * reciprocal) * (weights[i] * reciprocal);
  return std::sqrt(std::max(squares, 1.0f));
}

void encode_int8(const float* weights, Index groups, float peak, char* words) {
  const float scale = peak * (relative_norm(weights, groups * kGroupInputs, peak) / kInt8Norm);
  write_scale(words, scale);
  for (Index group = 0; group < groups; ++group, weights += kGroupInputs) {
    // Rounded up, so that the group's largest weight still fits.
    const int multiplier = int(sizes_of(weights, kGroupInputs).peak / scale / kLargestInt8) + 1;
    words[multiplier_offset(group)] = char(multiplier);
    std::int16_t codes[kGroupInputs];
    round_group(weights, 1 / (scale * multiplier), codes);
    StoredGroup<Format::int8> stored;
    for (Index line = 0; line < 2; ++line) {
#pragma omp simd
      for (Index i = 0; i < kQuarter; ++i)
        stored.lines[line][i] = codes[(line + 2) * kQuarter + i] << 8 | (codes[line * kQuarter + i] & 255);
    }
    stored.write(words, group);
  }
}

void decode_int8(const char* words, Index group, int* codes) {
  const int multiplier = std::uint8_t(words[multiplier_offset(group)]);
  StoredGroup<Format::int8> stored;
  stored.read(words, group);
  for (Index line = 0; line < 2; ++line) {
    for (Index i = 0; i < kQuarter; ++i) {
      codes[line * kQuarter + i] = std::int8_t(stored.lines[line][i]) * multiplier;
      codes[(line + 2) * kQuarter + i] = (stored.lines[line][i] >> 8) * multiplier;
    }
  }
}

}  // namespace

// Sixteen chains side by side, which a compiler may not make of one.
Sizes sizes_of(const float* weights, Index count) {
  typedef float Four __attribute__((vector_size(16)));
  typedef std::uint32_t FourWords __attribute__((vector_size(16)));
  const auto higher = [](auto a, auto b) { return a > b ? a : b; };
  Four peaks[4] = {};
  Four sums[4] = {};
  Index i = 0;
  for (; i + 16 <= count; i += 16) {
    for (int chain = 0; chain < 4; ++chain) {
      FourWords bits;
      std::memcpy(&bits, weights + i + 4 * chain, sizeof bits);
      const Four size = (Four)(bits & 0x7fffffffu);
      peaks[chain] = higher(peaks[chain], size);
      sums[chain] += size;
    }
  }
  const Four peak = higher(higher(peaks[0], peaks[1]), higher(peaks[2], peaks[3]));
  const Four sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  Sizes sizes{higher(higher(peak[0], peak[1]), higher(peak[2], peak[3])), (sum[0] + sum[1]) + (sum[2] + sum[3])};
  for (; i < count; ++i) {
    sizes.peak = higher(sizes.peak, std::abs(weights[i]));
    sizes.sum += std::abs(weights[i]);
  }
  return sizes;
}

void encode_run(Format format, const float* weights, Index groups, Sizes sizes, char* words) {
  if (std::isnan(sizes.sum) || std::isinf(sizes.peak)) return write_scale(words, NAN);
  const float peak = std::max(sizes.peak, kLeastPeak);
  if (format == Format::int8) return encode_int8(weights, groups, peak, words);
  encode_int12(weights, groups, peak, words);
}

void decode_run(Format format, const char* words, Index groups, float* weights) {
  float scale;
  std::memcpy(&scale, words, sizeof scale);
  const auto decode = format == Format::int8 ? decode_int8 : decode_int12;
  for (Index group = 0; group < groups; ++group, weights += kGroupInputs) {
    int codes[kGroupInputs];
    decode(words, group, codes);
    for (Index i = 0; i < kGroupInputs; ++i) weights[i] = codes[i] * scale;
  }
}

}  // namespace lorakit
