#include "levels.h"

#include <stdexcept>

#if defined(LORAKIT_HAS_AVXVNNI)
#include <cpuid.h>
#endif

namespace lorakit {

// VNNI changes only the integer kernels.
extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, emulated_kernels;
extern const IntegerKernels portable_integers, avx2_integers, avxvnni_integers, avx512_integers, avx512vnni_integers,
    emulated_integers;

namespace {

#if defined(LORAKIT_HAS_AVXVNNI)
// Before version 19, clang's __builtin_cpu_supports does not know it.
bool supports_avxvnni() {
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
}
#endif

std::vector<Level> find_native() {
  std::vector<Level> levels;
#if defined(LORAKIT_X86_LEVELS)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    if (__builtin_cpu_supports("avx512vnni")) levels.push_back({"avx512vnni", &avx512_kernels, &avx512vnni_integers});
    levels.push_back({"avx512", &avx512_kernels, &avx512_integers});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#if defined(LORAKIT_HAS_AVXVNNI)
    if (supports_avxvnni()) levels.push_back({"avxvnni", &avx2_kernels, &avxvnni_integers});
#endif
    levels.push_back({"avx2", &avx2_kernels, &avx2_integers});
  }
#endif
  levels.push_back({"portable", &portable_kernels, &portable_integers});
  return levels;
}

// In a virtual machine, each question to the processor is a trip through the host.
const std::vector<Level> kNative = find_native();

const std::vector<Level> kEmulated = {
#if defined(LORAKIT_EMULATE_AVX512)
    {"emulated-avx512", &emulated_kernels, &emulated_integers}
#endif
};

std::vector<std::string> names_of(const std::vector<Level>& levels) {
  std::vector<std::string> names;
  for (const Level& level : levels) names.push_back(level.name);
  return names;
}

}  // namespace

std::vector<std::string> available_levels() { return names_of(kNative); }

std::vector<std::string> emulated_levels() { return names_of(kEmulated); }

Level find_level(const std::string& name) {
  for (const auto* levels : {&kNative, &kEmulated}) {
    for (const Level& level : *levels) {
      if (level.name == name) return level;
    }
  }
  throw std::invalid_argument("this processor cannot run the level " + name);
}

}  // namespace lorakit
