// Runs a whole forward pass on a team of threads that wakes only once.
#pragma once

#include <functional>
#include <vector>

#include "kernels.h"

namespace lorakit {

// Tasks that may run in any order. A phase starts when every task of the one before has ended.
struct Phase {
  Index tasks;
  std::function<void(Index task, float* scratch)> run;
};

// Thread t may use `scratch_floats` floats from scratch + t * scratch_floats.
void run_phases(const std::vector<Phase>& phases, int threads, float* scratch, Index scratch_floats);

}  // namespace lorakit
