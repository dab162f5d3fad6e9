// Runs a whole forward pass on a team of threads that wakes only once.
#pragma once

#include <atomic>
#include <deque>
#include <functional>

#include "kernels.h"

namespace lorakit {

// Tasks that may run in any order. A phase starts when every task of the one before has ended.
struct Phase {
  Index tasks;
  std::function<void(Index task, float* scratch)> run;
  // Thread t may use `scratch_floats` floats from scratch + t * scratch_floats.
  float* scratch;
  Index scratch_floats;
};

// Only one thread may call its methods.
class PhaseQueue {
 public:
  void push(Phase phase);

  // Runs every phase, and leaves the queue empty. This thread first calls `produce`, which may push more phases
  // while the other threads already work. If that throws, so does this, once the phases have run.
  void run(int threads, const std::function<void()>& produce);

  bool is_empty() const { return entries_.empty(); }
  bool is_running() const { return is_running_; }

 private:
  struct alignas(kLineBytes) Entry {
    std::atomic<Index> claimed{0};
    std::atomic<Index> finished{0};
    alignas(kLineBytes) std::atomic<Entry*> next{nullptr};
    Phase phase;
  };

  void work(Index member);

  std::deque<Entry> entries_;  // which never moves them
  std::atomic<Entry*> first_{nullptr};
  std::atomic<bool> is_complete_{false};
  bool is_running_ = false;
};

}  // namespace lorakit
