#include "team.h"

#include <atomic>
#include <thread>

namespace lorakit {
namespace {

struct alignas(64) Progress {
  std::atomic<Index> claimed{0};
  std::atomic<Index> finished{0};
};

// Most waits last microseconds. A long one means that the awaited thread lost its core, so give it ours.
void wait_for(const std::atomic<Index>& finished, Index tasks) {
  for (Index spins = 0; finished.load(std::memory_order_acquire) < tasks; ++spins) {
    if (spins > 2000) {
      std::this_thread::yield();
    } else {
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  }
}

// Threads wait for tasks and not for each other, so one that is late or descheduled holds nobody up.
void work(const std::vector<Phase>& phases, std::vector<Progress>& progress, float* scratch) {
  for (std::size_t index = 0; index < phases.size(); ++index) {
    const Phase& phase = phases[index];
    auto& [claimed, finished] = progress[index];
    Index done = 0;
    for (Index task; (task = claimed.fetch_add(1, std::memory_order_relaxed)) < phase.tasks; ++done) {
      phase.run(task, scratch);
    }
    if (done) finished.fetch_add(done, std::memory_order_release);
    wait_for(finished, phase.tasks);
  }
}

}  // namespace

void run_phases(const std::vector<Phase>& phases, int threads, float* scratch, Index scratch_floats) {
  std::vector<Progress> progress(phases.size());
  std::atomic<Index> members{0};
  const auto join = [&] { work(phases, progress, scratch + members++ * scratch_floats); };
#ifdef _OPENMP
  // These are torch's own threads: a second pool would spin against them.
#pragma omp parallel num_threads(threads)
  join();
#else
  std::vector<std::thread> helpers;
  try {
    for (int helper = 1; helper < threads; ++helper) helpers.emplace_back(join);
  } catch (const std::exception&) {
    // The system has no more threads to give. Those that started will claim every task.
  }
  join();
  for (std::thread& helper : helpers) helper.join();
#endif
}

}  // namespace lorakit
