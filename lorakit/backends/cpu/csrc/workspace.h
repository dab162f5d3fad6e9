// What lasts from one forward pass to the next: the instruction level, the thread count and the buffers.
#pragma once

#include <string>
#include <vector>

#include "levels.h"
#include "memory.h"

namespace lorakit {

class Workspace {
 public:
  Workspace(const std::string& level, int threads);

  // A buffer is lent again once its last holder lets go, even if operations on it are still queued:
  // they run in order, so the next borrower's come after them. Buffers live as long as the workspace.
  std::shared_ptr<Memory> borrow(Index floats);

  // For use inside tasks. It cannot be borrowed: a buffer that is free now may have operations queued.
  std::shared_ptr<Memory> scratch(Index floats);

  const AttentionKernels& attention(CacheFormat format) const {
    return format == CacheFormat::int16 ? integers.attention : kernels.attention;
  }

  const Kernels& kernels;
  const IntegerKernels& integers;
  const int threads;

 private:
  std::vector<std::shared_ptr<Memory>> buffers_;
  std::shared_ptr<Memory> scratch_;
};

}  // namespace lorakit
