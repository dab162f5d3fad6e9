#include "team.h"

#include <exception>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace lorakit {
namespace {

// Most waits last microseconds. A long one means that the awaited thread lost its core, so give it ours.
void wait_until(auto is_ready) {
  for (Index spins = 0; !is_ready(); ++spins) {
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

// Member 0 is the calling thread.
void run_team(int threads, const std::function<void(Index member)>& join) {
#ifdef _OPENMP
  // These are torch's own threads: a second pool would spin against them.
#pragma omp parallel num_threads(threads)
  join(omp_get_thread_num());
#else
  std::vector<std::thread> helpers;
  try {
    for (int member = 1; member < threads; ++member) helpers.emplace_back(join, member);
  } catch (const std::exception&) {
    // The system has no more threads to give. Those that started will claim every task.
  }
  join(0);
  for (std::thread& helper : helpers) helper.join();
#endif
}

}  // namespace

void PhaseQueue::push(Phase phase) {
  std::atomic<Entry*>& link = entries_.empty() ? first_ : entries_.back().next;
  Entry& entry = entries_.emplace_back();
  entry.phase = std::move(phase);
  link.store(&entry, std::memory_order_release);
}

void PhaseQueue::run(int threads, const std::function<void()>& produce) {
  std::exception_ptr failure;
  is_running_ = true;
  run_team(threads, [&](Index member) {
    if (member == 0) {
      try {
        produce();
      } catch (const std::exception&) {
        failure = std::current_exception();
      }
      is_complete_.store(true, std::memory_order_release);
    }
    work(member);
  });
  entries_.clear();
  first_ = nullptr;
  is_complete_ = false;
  is_running_ = false;
  if (failure) std::rethrow_exception(failure);
}

// Threads wait for tasks and not for each other, so one that is late or descheduled holds nobody up.
void PhaseQueue::work(Index member) {
  for (const std::atomic<Entry*>* link = &first_;;) {
    wait_until([&] { return link->load(std::memory_order_acquire) || is_complete_.load(std::memory_order_acquire); });
    Entry* entry = link->load(std::memory_order_acquire);
    if (!entry) return;
    const Phase& phase = entry->phase;
    Index done = 0;
    for (Index task; (task = entry->claimed.fetch_add(1, std::memory_order_relaxed)) < phase.tasks; ++done) {
      phase.run(task, phase.scratch + member * phase.scratch_floats);
    }
    if (done) entry->finished.fetch_add(done, std::memory_order_release);
    wait_until([&] { return entry->finished.load(std::memory_order_acquire) >= phase.tasks; });
    link = &entry->next;
  }
}

}  // namespace lorakit
