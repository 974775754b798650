// Zeroed memory that costs nothing until it is touched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

namespace longstride {

using Memory = std::shared_ptr<uint8_t>;

// Aligned to a cache line at least. Throws std::bad_alloc.
Memory reserve_memory(size_t bytes);

// Returns the heap's free pages to the system, where the allocator would keep them.
void trim_heap();

// Cuts many tensors from few mappings, so that small ones sit on huge pages too. Any thread may use it.
class Arena {
 public:
  Memory take(size_t bytes);

 private:
  std::mutex mutex_;
  Memory block_;
  size_t used_ = 0;
  size_t size_ = 0;
};

}  // namespace longstride
