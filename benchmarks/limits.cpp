// Prints this machine's memory bandwidth in bytes a second, and its multiply rate in FLOP a second.
#include <omp.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#if defined(__AVX512BW__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
typedef float Floats __attribute__((vector_size(4 * kLanes)));

// Enough chains of sums to hide the instruction's latency, and few enough to stay in registers.
#if defined(__AVX2__)
constexpr long kChains = 12, kProductsInLane = 2;
// Pairs of int16, in assembly so that the compiler cannot multiply just once.
inline Floats multiply_add(Floats sum, Floats factor) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %1, %1, %0" : "+v"(sum) : "v"(factor));
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpwssd %1, %1, %0" : "+x"(sum) : "x"(factor));
#else
  Floats products;
  asm volatile("vpmaddwd %2, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=v"(products) : "v"(factor));
#endif
  return sum;
}
#else
constexpr long kChains = 12, kProductsInLane = 1;
inline Floats multiply_add(Floats sum, Floats factor) { return sum * factor + factor; }
#endif

constexpr long kBytes = 1L << 30, kStreams = 8, kRounds = 20'000'000;
volatile float sink;

// Several streams for each thread, with or without prefetching: whichever this processor likes best counts.
template <bool prefetch>
void read_share(const char* memory) {
  const long share = kBytes / omp_get_num_threads() / kStreams / 4096 * 4096;
  const char* start = memory + omp_get_thread_num() * kStreams * share;
  Floats sums[kStreams] = {};
  for (long offset = 0; offset < share; offset += 64) {
#pragma GCC unroll 8
    for (long stream = 0; stream < kStreams; ++stream) {
      if (prefetch) __builtin_prefetch(start + stream * share + offset + 1024);
      sums[stream] += *reinterpret_cast<const Floats*>(start + stream * share + offset);
    }
  }
  for (Floats sum : sums) sink = sum[0];
}

void multiply() {
  Floats sums[kChains];
  const Floats factor = Floats{} + (0.5f + sink);
  for (Floats& sum : sums) sum = Floats{} + sink;
  for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
    for (Floats& sum : sums) sum = multiply_add(sum, factor);
  }
  for (Floats sum : sums) {
    for (int lane = 0; lane < kLanes; ++lane) sink = 0 * sum[lane];
  }
}

template <class Work>
double best_seconds(Work work) {
  double best = 1e9;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const double started = omp_get_wtime();
#pragma omp parallel
    work();
    best = std::min(best, omp_get_wtime() - started);
  }
  return best;
}

int main() {
  char* memory = static_cast<char*>(std::aligned_alloc(1 << 21, kBytes));
#ifdef MADV_HUGEPAGE
  madvise(memory, kBytes, MADV_HUGEPAGE);
#endif
  std::memset(memory, 0x3c, kBytes);
  const double reading =
      std::min(best_seconds([=] { read_share<false>(memory); }), best_seconds([=] { read_share<true>(memory); }));
  sink = 0;
  const double operations = 2.0 * kProductsInLane * kLanes * kChains * kRounds * omp_get_max_threads();
  std::printf("%g %g\n", kBytes / reading, operations / best_seconds(multiply));
}
