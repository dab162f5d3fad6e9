// From the formats of ../narrow/layout.h to int16, in registers.
#pragma once

#include "../narrow/layout.h"
#include "widening.h"

namespace lorakit {
namespace {

// (a * b + 2^14) >> 15. They must not both be -2^15.
LORAKIT_INLINE Shorts multiply_fractions(Shorts a, Shorts b) {
#if defined(LORAKIT_AVX512)
  return (Shorts)_mm512_mulhrs_epi16((__m512i)a, (__m512i)b);
#elif defined(LORAKIT_LEVEL_avx2)
  return (Shorts)_mm256_mulhrs_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
  return vqrdmulhq_s16(a, b);
#else
  const Integers low = (((Integers)a << 16 >> 16) * ((Integers)b << 16 >> 16) + (1 << 14)) >> 15;
  const Integers high = (((Integers)a >> 16) * ((Integers)b >> 16) + (1 << 14)) >> 15;
  return (Shorts)((low & 0xffff) | high << 16);
#endif
}

// A table's entries for one nibble of each int16's low byte, and of its high byte.
struct Entries {
  Shorts of_low_bytes;
  Shorts of_high_bytes;
};

// `Shift` is 0 for the low nibbles, and 4 for the high ones.
template <int Shift>
LORAKIT_INLINE Entries look_up(const LevelTable& table, Shorts codes) {
#if defined(LORAKIT_AVX512)
  // The instruction reads five bits, and finds the same entry whatever the fifth is.
  const __m512i entries = load<__m512i>(table.whole);
  return {(Shorts)_mm512_permutexvar_epi16((__m512i)(codes >> Shift), entries),
          (Shorts)_mm512_permutexvar_epi16((__m512i)(codes >> (Shift + 8)), entries)};
#elif defined(LORAKIT_LEVEL_avx2)
  // It can look up only bytes. Interleaving the two results undoes the first shuffle.
  const __m256i apart =
      _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15));
  const __m256i nibbles = (__m256i)((Shorts)_mm256_shuffle_epi8((__m256i)codes, apart) >> Shift & 0x0f0f);
  const __m256i low = _mm256_shuffle_epi8(load<__m256i>(table.low_bytes), nibbles);
  const __m256i high = _mm256_shuffle_epi8(load<__m256i>(table.high_bytes), nibbles);
  return {(Shorts)_mm256_unpacklo_epi8(low, high), (Shorts)_mm256_unpackhi_epi8(low, high)};
#elif defined(__aarch64__)
  const uint8x16_t nibbles = (uint8x16_t)(codes >> Shift & 0x0f0f);
  const uint8x16_t low = vqtbl1q_u8(vld1q_u8(table.low_bytes), nibbles);
  const uint8x16_t high = vqtbl1q_u8(vld1q_u8(table.high_bytes), nibbles);
  return {(Shorts)vtrn1q_u8(low, high), (Shorts)vtrn2q_u8(low, high)};
#else
  Entries entries{};
  for (int lane = 0; lane < 2 * kLanes; ++lane) {
    entries.of_low_bytes[lane] = table.whole[codes[lane] >> Shift & 15];
    entries.of_high_bytes[lane] = table.whole[codes[lane] >> (Shift + 8) & 15];
  }
  return entries;
#endif
}

// The int16 at `slot` of each output's header, in both halves of its word.
LORAKIT_INLINE Shorts header_slot(const char* header, std::size_t slot) {
  const Words own = load<Words>(header + (1 + slot / 2) * kLineBytes) >> int(slot % 2 * 16) & 0xffff;
  return (Shorts)(own | own << 16);
}

template <>
struct Widener<Format::codebook> {
  const LevelTable* levels;
  Shorts multipliers;

  Widener() = default;
  LORAKIT_INLINE Widener(const NarrowParts& parts, const char* header, Index group)
      : levels(parts.levels), multipliers(header_slot(header, group >> parts.segment_shift)) {}

  LORAKIT_INLINE void widen(const char* step, auto use) const {
    const Shorts codes = load<Shorts>(step);
    const Entries even = look_up<0>(*levels, codes);
    use(0, multiply_fractions(even.of_low_bytes, multipliers));
    use(2, multiply_fractions(even.of_high_bytes, multipliers));
    const Entries odd = look_up<4>(*levels, codes);
    use(1, multiply_fractions(odd.of_low_bytes, multipliers));
    use(3, multiply_fractions(odd.of_high_bytes, multipliers));
  }
};

template <int Bits, int LevelShift>
struct AffineWidener {
  Shorts multipliers;
  Shorts zeros;

  AffineWidener() = default;
  LORAKIT_INLINE AffineWidener(const NarrowParts& parts, const char* header, Index group)
      : multipliers(header_slot(header, 2 * (group >> parts.segment_shift))),
        zeros(header_slot(header, 2 * (group >> parts.segment_shift) + 1)) {}

  LORAKIT_INLINE void widen(const char* step, auto use) const {
    constexpr int kLines = Bits / 4;
    constexpr std::int16_t kMask = ((1 << Bits) - 1) << LevelShift;
    LORAKIT_UNROLL
    for (int pair = 0; pair < 4; ++pair) {
      const Shorts codes = load<Shorts>(step + pair % kLines * kLineBytes);
      const int shift = LevelShift - pair / kLines * Bits;
      const Shorts moved = shift < 0 ? codes >> -shift : codes << shift;
      use(pair, multiply_fractions((moved & kMask) - zeros, multipliers));
    }
  }
};

template <>
struct Widener<Format::affine4> : AffineWidener<4, kAffine4Shift> {
  using AffineWidener::AffineWidener;
};

template <>
struct Widener<Format::affine8> : AffineWidener<8, kAffine8Shift> {
  using AffineWidener::AffineWidener;
};

// Both are negated, since int16 has -2^15 and not 2^15. A subnormal code's level is under 1, and is taken as 0.
constexpr LevelTable kSignificands =
    table_of([](int nibble) { return (nibble < 8 ? -8 - nibble : nibble) * (1 << (kFloat8Shift + 5)); });
constexpr LevelTable kPowers = table_of([](int exponent) { return exponent ? -(1 << exponent) : 0; });

template <>
struct Widener<Format::float8> {
  Shorts multipliers;

  Widener() = default;
  LORAKIT_INLINE Widener(const NarrowParts& parts, const char* header, Index group)
      : multipliers(header_slot(header, group >> parts.segment_shift)) {}

  LORAKIT_INLINE void widen(const char* step, auto use) const {
    LORAKIT_UNROLL
    for (int line = 0; line < 2; ++line) {
      const Shorts codes = load<Shorts>(step + line * kLineBytes);
      const Entries significands = look_up<0>(kSignificands, codes);
      const Entries powers = look_up<4>(kPowers, codes);
      use(line, weights(significands.of_low_bytes, powers.of_low_bytes));
      use(line + 2, weights(significands.of_high_bytes, powers.of_high_bytes));
    }
  }

  LORAKIT_INLINE Shorts weights(Shorts significands, Shorts powers) const {
    return multiply_fractions(multiply_fractions(significands, powers), multipliers);
  }
};

}  // namespace
}  // namespace lorakit
