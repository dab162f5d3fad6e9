// The scan of one head's matrix, token by token. It is compiled for each level.
//
// No element of a value depends on another. So the matrix is kept as *strips* of a few elements, each
// [key size, width], and a strip goes through the whole span while it stays in the first-level cache.
#pragma once

#include "level_convolution.h"

namespace lorakit {
namespace {

constexpr int kStripVectors = 4;
constexpr Index kStripWidth = kStripVectors * kLanes;
static_assert(kStripWidth <= kWidestStrip);

// Where nothing is written, a state decays into subnormal numbers, which x86 multiplies a hundred times as slowly.
class SubnormalsAsZero {
#if defined(__SSE2__)
 public:
  SubnormalsAsZero() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~SubnormalsAsZero() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#endif
};

// The last strip of a head may be narrower than the others.
template <bool IsWhole>
struct Strip {
  Index first;  // among the head's values
  Index narrow_width;

  LORAKIT_INLINE Index width() const { return IsWhole ? kStripWidth : narrow_width; }

  LORAKIT_INLINE Floats get(const float* row, int vector) const {
    const Index lanes = width() - vector * kLanes;
    return lanes > 0 ? load_part(row + vector * kLanes, lanes) : Floats{};
  }

  LORAKIT_INLINE void set(float* row, int vector, Floats value) const {
    const Index lanes = width() - vector * kLanes;
    if (lanes > 0) save_part(row + vector * kLanes, value, lanes);
  }
};

LORAKIT_INLINE void fetch_floats(const float* start, Index count) {
  for (Index i = 0; i < count; i += kPanelWidth) __builtin_prefetch(start + i);
}

// Takes the strip from `before` to `after`, which may be the same, and fetches as much from `upcoming`.
template <bool IsWhole>
LORAKIT_INLINE void scan_token(const ScanTask& task, Strip<IsWhole> strip, Index row, const float* before, float* after,
                               const float* upcoming) {
  const Index key_size = task.key_size;
  const float* query = task.queries + row * task.input_stride;
  const float* key = task.keys + row * task.input_stride;
  const float* value = task.values + row * task.input_stride + strip.first;
  const Floats decay = splat(task.steps[row].decay);

  Floats recalled[kStripVectors] = {};
  if (task.is_delta) {
    for (Index i = 0; i < key_size; ++i) {
      LORAKIT_UNROLL
      for (int v = 0; v < kStripVectors; ++v)
        recalled[v] = multiply_add(splat(key[i]), strip.get(before + i * strip.width(), v), recalled[v]);
    }
  }

  Floats change[kStripVectors], sums[kStripVectors];
  LORAKIT_UNROLL
  for (int v = 0; v < kStripVectors; ++v) {
    change[v] = (strip.get(value, v) - decay * recalled[v]) * task.steps[row].strength;
    sums[v] = strip.get(value, v) * task.skip;
  }
  for (Index i = 0; i < key_size; ++i) {
    const Index start = i * strip.width();
    const Floats key_element = splat(key[i]);
    const Floats query_element = splat(query[i]);
    fetch_floats(upcoming + start, kStripWidth);
    LORAKIT_UNROLL
    for (int v = 0; v < kStripVectors; ++v) {
      const Floats state = multiply_add(key_element, change[v], decay * strip.get(before + start, v));
      strip.set(after + start, v, state);
      sums[v] = multiply_add(query_element, state, sums[v]);
    }
  }

  float* output = task.output.data + row * task.output.stride + strip.first;
  LORAKIT_UNROLL
  for (int v = 0; v < kStripVectors; ++v) strip.set(output, v, sums[v]);
}

// A token whose state is wanted computes straight into its slot, so decoding reads and writes a state once.
template <bool IsWhole>
void scan_strip(const ScanTask& task, Strip<IsWhole> strip, float* scratch) {
  const StatePart& state = task.state;
  const Index offset = strip.first * task.key_size;
  const Index floats = strip.width() * task.key_size;
  const auto in_slot = [&](const StateWrite* write) { return state.first + write->slot * state.slot_floats + offset; };

  if (!state.read) __builtin_memset(scratch, 0, floats * sizeof(float));
  const float* before = state.read ? state.read + offset : scratch;
  const StateWrite* write = state.writes;
  for (Index row = 0; row < task.rows; ++row) {
    const auto is_due = [&] { return write != state.writes_end && write->rows == row + 1; };
    const bool is_last = row + 1 == task.rows;
    if (!is_last) {
      const Index next = (row + 1) * task.input_stride;
      fetch_floats(task.queries + next, task.key_size);
      fetch_floats(task.keys + next, task.key_size);
      fetch_floats(task.values + next + strip.first, strip.width());
    }
    float* after = is_due() ? in_slot(write++) : scratch;
    // The next strip follows this one in memory, even if it is the next head's.
    const float* upcoming = is_last && state.read ? state.read + offset + floats : after;
    scan_token(task, strip, row, before, after, upcoming);
    for (; is_due(); ++write) __builtin_memmove(in_slot(write), after, floats * sizeof(float));
    before = after;
  }
}

inline void scan(const ScanTask& task, float* scratch) {
  [[maybe_unused]] const SubnormalsAsZero while_scanning;
  Index first = 0;
  for (; first + kStripWidth <= task.value_size; first += kStripWidth) scan_strip<true>(task, {first, 0}, scratch);
  if (first < task.value_size) scan_strip<false>(task, {first, task.value_size - first}, scratch);
}

}  // namespace
}  // namespace lorakit
