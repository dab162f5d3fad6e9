// From the exact panels of ../narrow/layout.h to panels of float32.
#pragma once

#include "../narrow/layout.h"
#include "vector.h"

namespace lorakit {
namespace {

struct GroupPlaces {
  CodePlace of_input[kGroupInputs];

  constexpr explicit GroupPlaces(int bits) {
    for (int input = 0; input < kGroupInputs; ++input) of_input[input] = place_of(bits, input);
  }
};

LORAKIT_INLINE Floats to_floats(Words whole) { return __builtin_convertvector((Integers)whole, Floats); }

LORAKIT_INLINE Floats codebook_values(const float* codebook, Words codes) {
#if defined(LORAKIT_AVX512)
  return _mm512_maskz_permutexvar_ps(0xffff, (__m512i)codes, load(codebook));
#elif defined(LORAKIT_LEVEL_avx2)
  const Floats lower = _mm256_permutevar8x32_ps(load(codebook), (__m256i)codes);
  const Floats upper = _mm256_permutevar8x32_ps(load(codebook + 8), (__m256i)codes);
  return _mm256_blendv_ps(lower, upper, (Floats)(codes << 28));
#else
  Floats values{};
  for (int lane = 0; lane < kLanes; ++lane) values[lane] = codebook[codes[lane]];
  return values;
#endif
}

LORAKIT_INLINE Floats float8_values(Words codes) {
  const Words exponents = codes >> 4;
  const Words fractions = codes & 7;
  const Floats normal = (Floats)((exponents + 120) << 23 | fractions << 20);
  const Floats finite = exponents == 0 ? to_floats(fractions) * 0x1p-9f : normal;
  const Floats size = finite > 448.0f ? splat(__builtin_nanf("")) : finite;
  return (Floats)((Words)size | (codes & 8) << 28);
}

// For one vector of outputs. `words` is their place in the panel's first line.
template <Format format>
void widen_outputs(const Product& product, const char* words, float* target) {
  static constexpr GroupPlaces kPlaces(code_bits(format));
  const NarrowParts parts = product.narrow;
  const Index groups = parts_of(product.depth, parts.group_size);
  for (Index group = 0; group < groups; ++group) {
    const Floats scales = load(words + group * kLineBytes);
    Floats zeros{};
    if constexpr (is_affine(format))
      zeros = to_floats(load<Words>(words + zero_offset(groups, group - group % 4)) >> int(group % 4 * 8) & 255);
    const std::size_t end = smaller(product.depth, (group + 1) * parts.group_size);
    for (std::size_t input = group * parts.group_size; input < end; ++input) {
      const CodePlace place = kPlaces.of_input[input % kGroupInputs];
      const char* line = words + parts.header_bytes + input / kGroupInputs * group_bytes(format) + place.offset;
      const Words codes = load<Words>(line) >> place.shift & ((1 << code_bits(format)) - 1);
      Floats values = to_floats(codes) - zeros;
      if constexpr (format == Format::codebook) values = codebook_values(parts.codebook, codes);
      if constexpr (format == Format::float8) values = float8_values(codes);
      save(target + input * kPanelWidth, round_weights<Words>(values * scales, parts.rounded_to));
    }
  }
}

void widen_exactly(const Product& product, float* target) {
  auto widen = widen_outputs<Format::codebook>;
  if (product.format == Format::affine4) widen = widen_outputs<Format::affine4>;
  if (product.format == Format::affine8) widen = widen_outputs<Format::affine8>;
  if (product.format == Format::float8) widen = widen_outputs<Format::float8>;
  for (Index panel = 0; panel < panels_for(product.columns); ++panel) {
    for (Index first = 0; first < kPanelWidth; first += kLanes) {
      const char* words = product.panels + panel * product.panel_bytes + first * sizeof(float);
      widen(product, words, target + panel * product.depth * kPanelWidth + first);
    }
  }
}

}  // namespace
}  // namespace lorakit
