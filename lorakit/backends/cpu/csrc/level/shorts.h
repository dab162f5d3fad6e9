// Vectors of int16, and the few operations on them that differ between levels.
#pragma once

#include "../integers.h"
#include "vector.h"

namespace lorakit {
namespace {

// Each lane of `Integers` is a pair of these.
typedef std::int16_t Shorts __attribute__((vector_size(4 * kLanes)));

// sum + a[0] * b[0] + a[1] * b[1], for each pair. It is assembly for the same reason as `add_product`.
LORAKIT_INLINE Integers add_pair_products(Integers sum, Shorts a, Shorts b) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#elif defined(LORAKIT_LEVEL_avx2) || defined(LORAKIT_AVX512)
  Integers products;
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(a), "v"(b));
#elif defined(__SSE2__) && defined(LORAKIT_LEVEL_portable)
  sum += (Integers)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
  sum = vmlal_s16(sum, vmovn_s32((int32x4_t)a), vmovn_s32((int32x4_t)b));
  sum = vmlal_s16(sum, vshrn_n_s32((int32x4_t)a, 16), vshrn_n_s32((int32x4_t)b, 16));
#else
  sum += ((Integers)a << 16 >> 16) * ((Integers)b << 16 >> 16) + ((Integers)a >> 16) * ((Integers)b >> 16);
#endif
  return sum;
}

// The low (0) or the high (1) byte of each int16, with its sign, times a multiplier below 256.
template <int Byte>
LORAKIT_INLINE Shorts multiply_byte(Shorts bytes, Shorts multipliers) {
#if defined(LORAKIT_AVX512)
  return (Shorts)_mm512_maddubs_epi16((__m512i)(multipliers << 8 * Byte), (__m512i)bytes);
#elif defined(LORAKIT_LEVEL_avx2)
  return (Shorts)_mm256_maddubs_epi16((__m256i)(multipliers << 8 * Byte), (__m256i)bytes);
#else
  return (bytes << 8 * (1 - Byte) >> 8) * multipliers;
#endif
}

LORAKIT_INLINE Shorts splat_pair(const std::int16_t* pair) { return (Shorts)(Words{} + load<std::uint32_t>(pair)); }

// Rounds to the nearest, and to even on a tie.
LORAKIT_INLINE void save_shorts(std::int16_t* target, Floats value) {
  typedef std::int16_t Half __attribute__((vector_size(2 * kLanes)));
  // Adding 1.5 * 2^23 leaves the whole number in the low bits.
  const Half rounded = __builtin_convertvector((Integers)(value + 12582912.0f), Half);
  __builtin_memcpy(target, &rounded, sizeof rounded);
}

}  // namespace
}  // namespace lorakit
