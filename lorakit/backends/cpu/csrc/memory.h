// Memory straight from the operating system: zeroed, resident only once touched, and returned when freed.
#pragma once

#include <memory>

#include "check.h"

namespace lorakit {

// AddressSanitizer cannot see inside a mapping, so that build gives each object an exact heap block.
#ifdef LORAKIT_SANITIZE
constexpr bool kExactAllocations = true;
#else
constexpr bool kExactAllocations = false;
#endif

enum class Pages { small, huge };

class Memory {
 public:
  Memory(Index bytes, Pages pages);
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();

  char* data() const { return data_; }
  Index bytes() const { return bytes_; }

  // Hands the pages back. The memory stays usable, and its content is lost.
  void discard();

 private:
  char* data_;
  Index bytes_;
};

// Lays many matrices side by side on huge pages, which spares the TLB as weights stream past.
class Arena {
 public:
  explicit Arena(Index chunk_bytes) : chunk_bytes_(chunk_bytes) {}

  // The result keeps its chunk alive.
  std::shared_ptr<char> allocate(Index bytes);

 private:
  Index chunk_bytes_;
  Index used_ = 0;
  std::shared_ptr<Memory> chunk_;
};

}  // namespace lorakit
