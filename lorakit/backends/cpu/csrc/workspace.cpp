#include "workspace.h"

#include <bit>

namespace lorakit {
namespace {

constexpr int kMostThreads = 1024;

std::vector<std::pair<std::string, const Kernels*>> runnable_levels() {
  std::vector<std::pair<std::string, const Kernels*>> levels;
#if defined(LORAKIT_X86_LEVELS)
#if defined(LORAKIT_EMULATE_AVX512)
  levels.emplace_back("avx512bf16", &avx512bf16_kernels);
  levels.emplace_back("avx512", &avx512_kernels);
#else
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    if (__builtin_cpu_supports("avx512bf16")) levels.emplace_back("avx512bf16", &avx512bf16_kernels);
    levels.emplace_back("avx512", &avx512_kernels);
  }
#endif
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) levels.emplace_back("avx2", &avx2_kernels);
#endif
  levels.emplace_back("portable", &portable_kernels);
  return levels;
}

const Kernels& find_level(const std::string& wanted) {
  for (const auto& [name, kernels] : runnable_levels()) {
    if (name == wanted) return *kernels;
  }
  throw std::invalid_argument("this processor cannot run the level " + wanted);
}

// Powers of two bound how many buffers a growing batch leaves behind.
std::shared_ptr<Memory> make_buffer(Index bytes) {
  const Index capacity = kExactAllocations ? bytes : Index(std::bit_ceil(std::size_t(bytes)));
  return std::make_shared<Memory>(capacity, Pages::small);
}

bool is_free_for(const std::shared_ptr<Memory>& buffer, Index bytes) {
  return buffer.use_count() == 1 && (kExactAllocations ? buffer->bytes() == bytes : buffer->bytes() >= bytes);
}

}  // namespace

std::vector<std::string> available_levels() {
  std::vector<std::string> names;
  for (const auto& level : runnable_levels()) names.push_back(level.first);
  return names;
}

Workspace::Workspace(const std::string& level, int threads) : kernels(find_level(level)), threads(threads) {
  require(threads >= 1 && threads <= kMostThreads, "the thread count must be from 1 to 1024");
}

std::shared_ptr<Memory> Workspace::borrow(Index floats) {
  const Index bytes = checked_product(floats, sizeof(float));
  const std::shared_ptr<Memory>* best = nullptr;
  for (const auto& buffer : buffers_) {
    if (is_free_for(buffer, bytes) && (!best || buffer->bytes() < (*best)->bytes())) best = &buffer;
  }
  if (best) return *best;
  return buffers_.emplace_back(make_buffer(bytes));
}

std::shared_ptr<Memory> Workspace::scratch(Index floats) {
  const Index bytes = checked_product(floats, sizeof(float));
  if (!scratch_ || !is_free_for(scratch_, bytes)) scratch_ = make_buffer(bytes);
  return scratch_;
}

}  // namespace lorakit
