// The instruction levels, and which of them this processor can run.
#pragma once

#include <string>
#include <vector>

#include "integers.h"

namespace lorakit {

// x86 multiplies and adds a pair of int16 in the time of one float32. NEON takes as long for each.
#if defined(LORAKIT_X86_LEVELS)
constexpr bool kHasFastIntegers = true;
#else
constexpr bool kHasFastIntegers = false;
#endif

struct Level {
  std::string name;
  const Kernels* kernels;
  const IntegerKernels* integers;
};

// Best first.
std::vector<std::string> available_levels();

// Those built from plain instructions, so that their logic can be tested on any processor. They are slow.
std::vector<std::string> emulated_levels();

Level find_level(const std::string& name);

}  // namespace lorakit
