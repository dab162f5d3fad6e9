#include "workspace.h"

#include <bit>

namespace lorakit {
namespace {

constexpr int kMostThreads = 1024;

// Powers of two bound how many buffers a growing batch leaves behind.
std::shared_ptr<Memory> make_buffer(Index bytes) {
  const Index capacity = kExactAllocations ? bytes : Index(std::bit_ceil(std::size_t(bytes)));
  return std::make_shared<Memory>(capacity, Pages::small);
}

bool is_free_for(const std::shared_ptr<Memory>& buffer, Index bytes) {
  return buffer.use_count() == 1 && (kExactAllocations ? buffer->bytes() == bytes : buffer->bytes() >= bytes);
}

}  // namespace

Workspace::Workspace(const std::string& level, int threads)
    : kernels(*find_level(level).kernels), integers(*find_level(level).integers), threads(threads) {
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
