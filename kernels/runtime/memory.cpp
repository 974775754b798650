#include "runtime/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <new>

#include "layout.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace longstride {

#ifdef LONGSTRIDE_SANITIZE

// AddressSanitizer guards the edges of heap blocks only.
Memory reserve_memory(size_t bytes) {
  auto* block = static_cast<uint8_t*>(::operator new(bytes, std::align_val_t{kLine}));
  std::memset(block, 0, bytes);
  return {block, [](uint8_t* p) { ::operator delete(p, std::align_val_t{kLine}); }};
}
constexpr size_t kArenaBlock = 0;

#else

Memory reserve_memory(size_t bytes) {
  constexpr size_t kHugePage = size_t{2} << 20;
  const bool huge = bytes >= kHugePage;
  const size_t length = bytes + (huge ? kHugePage : 1);
  void* start = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (huge) madvise(start, length, MADV_HUGEPAGE);  // a stream over small pages stalls on the TLB
#endif
  const uintptr_t aligned = round_up<uintptr_t>(uintptr_t(start), huge ? kHugePage : 1);
  return {reinterpret_cast<uint8_t*>(aligned), [=](uint8_t*) { munmap(start, length); }};
}
constexpr size_t kArenaBlock = size_t{256} << 20;

#endif

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

Memory Arena::take(size_t bytes) {
  const std::lock_guard lock(mutex_);
  bytes = round_up<size_t>(bytes, kLine);
  if (used_ + bytes > size_) {
    const size_t size = std::max(bytes, kArenaBlock);
    block_ = reserve_memory(size);
    size_ = size;
    used_ = 0;
  }
  Memory part(block_, block_.get() + used_);
  used_ += bytes;
  return part;
}

}  // namespace longstride
