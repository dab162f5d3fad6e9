#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace lorakit {

Memory::Memory(Index bytes, [[maybe_unused]] Pages pages) : bytes_(std::max<Index>(bytes, 1)) {
  void* start = kExactAllocations
                    ? std::calloc(bytes_, 1)
                    : mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (!start || start == MAP_FAILED) throw std::bad_alloc();
  data_ = static_cast<char*>(start);
#ifdef MADV_HUGEPAGE
  if (!kExactAllocations) madvise(data_, bytes_, pages == Pages::huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

Memory::~Memory() {
  if (kExactAllocations) {
    std::free(data_);
  } else {
    munmap(data_, bytes_);
  }
}

void Memory::discard() {
  if (!kExactAllocations) madvise(data_, bytes_, MADV_DONTNEED);
}

std::shared_ptr<char> Arena::allocate(Index bytes) {
  if (kExactAllocations || !chunk_ || used_ + bytes > chunk_->bytes()) {
    chunk_ = std::make_shared<Memory>(kExactAllocations ? bytes : std::max(bytes, chunk_bytes_), Pages::huge);
    used_ = 0;
  }
  std::shared_ptr<char> result(chunk_, chunk_->data() + used_);
  used_ += round_up(bytes, kLineBytes);
  return result;
}

}  // namespace lorakit
