// The vector type of the level being compiled, and the few operations that differ between levels.
#pragma once

#include "../kernels.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// For tests, the widest level is also compiled without its instructions.
#if defined(__AVX512F__) && defined(LORAKIT_LEVEL_avx512)
#define LORAKIT_AVX512
#endif

// Unrolled in plain instructions, the emulated level would take minutes to compile.
#if defined(LORAKIT_LEVEL_avx512) && !defined(LORAKIT_AVX512)
#define LORAKIT_INLINE_LAMBDA
#define LORAKIT_UNROLL
#else
#define LORAKIT_INLINE_LAMBDA __attribute__((always_inline))
#define LORAKIT_UNROLL _Pragma("GCC unroll 16")
#endif
#define LORAKIT_INLINE inline LORAKIT_INLINE_LAMBDA

namespace lorakit {
namespace {

// kTilePanels[r] is how many panels a tile of r rows spans: as many as its sums fit in registers.
#if defined(LORAKIT_LEVEL_avx512)
constexpr int kLanes = 16;
constexpr int kTilePanels[] = {0, 4, 4, 4, 4, 4, 4};
#elif defined(LORAKIT_LEVEL_avx2)
constexpr int kLanes = 8;
constexpr int kTilePanels[] = {0, 4, 2, 1, 1, 1, 1};
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kTilePanels[] = {0, 2, 2, 1, 1};
#else
constexpr int kLanes = 4;
constexpr int kTilePanels[] = {0, 2, 1};
#endif

constexpr int kTileRows = sizeof(kTilePanels) / sizeof(int) - 1;
constexpr int kPanelVectors = kPanelWidth / kLanes;

typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef std::int32_t Integers __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Words __attribute__((vector_size(4 * kLanes)));

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a > b ? a : b; }
constexpr Index parts_of(Index whole, Index part) { return (whole + part - 1) / part; }
constexpr Index panels_for(Index columns) { return parts_of(columns, kPanelWidth); }

template <class Value = Floats>
LORAKIT_INLINE Value load(const void* source) {
  Value value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

LORAKIT_INLINE void save(float* target, Floats value) { __builtin_memcpy(target, &value, sizeof value); }

// The first `count` lanes. The others are zero.
LORAKIT_INLINE Floats load_part(const float* source, Index count) {
  if (count >= kLanes) return load(source);
  float lanes[kLanes] = {};
  for (Index lane = 0; lane < count; ++lane) lanes[lane] = source[lane];
  return load(lanes);
}

LORAKIT_INLINE void save_part(float* target, Floats value, Index count) {
  if (count >= kLanes) return save(target, value);
  float lanes[kLanes];
  save(lanes, value);
  for (Index lane = 0; lane < count; ++lane) target[lane] = lanes[lane];
}

LORAKIT_INLINE Floats splat(float value) { return value - Floats{}; }

// The build forbids the compiler to fuse on its own, since it might do so in one tile and not another.
LORAKIT_INLINE Floats multiply_add(Floats a, Floats b, Floats sum) {
#if defined(LORAKIT_AVX512)
  return _mm512_fmadd_ps(a, b, sum);
#elif defined(LORAKIT_LEVEL_avx2)
  return _mm256_fmadd_ps(a, b, sum);
#elif defined(__aarch64__)
  return vfmaq_f32(sum, a, b);
#else
  return a * b + sum;
#endif
}

// The same, for a tile's sums. A tile needs nearly every register, and left to choose the form of the
// instruction or its place, GCC hoists loads, runs out of registers and spills the sums.
LORAKIT_INLINE Floats add_product(Floats sum, Floats a, Floats b) {
#if defined(LORAKIT_LEVEL_avx2) || defined(LORAKIT_AVX512)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return multiply_add(a, b, sum);
#endif
}

LORAKIT_INLINE Floats first_of_pairs(Words pairs) { return (Floats)(pairs << 16); }
LORAKIT_INLINE Floats second_of_pairs(Words pairs) { return (Floats)(pairs & 0xffff0000u); }

// Rounds to the nearest, and to even on a tie.
LORAKIT_INLINE std::uint16_t to_bfloat16(float value) {
  const auto bits = load<std::uint32_t>(&value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

// Combines the lanes by halves, in one fixed order.
LORAKIT_INLINE float fold(Floats value, auto combine) {
  float lanes[kLanes];
  save(lanes, value);
  LORAKIT_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    LORAKIT_UNROLL
    for (int lane = 0; lane < half; ++lane) lanes[lane] = combine(lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
}

LORAKIT_INLINE float lane_sum(Floats value) {
  return fold(value, [](float a, float b) { return a + b; });
}

// e^x for x <= 0, as precise as x itself. It is zero below -60, which is far under float32's
// resolution next to e^0 and keeps slow subnormal numbers out of later products.
// Each is one long chain of operations, so several side by side keep the processor busier.
template <int Count>
LORAKIT_INLINE void exponentiate(Floats (&x)[Count]) {
  // Adding 1.5 * 2^23 rounds to a whole number and leaves that in the low bits, here with the exponent's bias.
  const Floats rounder = splat(12582912.0f + 127);
  Floats shifted[Count], rest[Count], series[Count];
  LORAKIT_UNROLL
  for (int i = 0; i < Count; ++i) {
    shifted[i] = multiply_add(x[i], splat(1.44269504f), rounder);
    rest[i] = multiply_add(shifted[i] - rounder, splat(-0.693147181f), x[i]);
    series[i] = splat(0.00138146128f);
  }
  // Fitted for the least relative error, 3e-9, where `rest` is within ln(2) / 2 of zero.
  constexpr float coefficients[] = {0.00836871006f, 0.041668389f, 0.166665211f, 0.49999994f, 1, 1};
  LORAKIT_UNROLL
  for (float coefficient : coefficients) {
    LORAKIT_UNROLL
    for (int i = 0; i < Count; ++i) series[i] = multiply_add(series[i], rest[i], splat(coefficient));
  }
  LORAKIT_UNROLL
  for (int i = 0; i < Count; ++i)
    x[i] = x[i] < splat(-60.0f) ? Floats{} : series[i] * (Floats)((Words)shifted[i] << 23);
}

}  // namespace
}  // namespace lorakit
