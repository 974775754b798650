// Zeroed memory that costs nothing until it is touched.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace longstride {

using Memory = std::shared_ptr<uint8_t>;

// Aligned to a cache line at least. Throws std::bad_alloc.
Memory reserve_memory(size_t bytes);

// Cuts many tensors from few mappings, so that small ones sit on huge pages too.
class Arena {
 public:
  Memory take(size_t bytes);

 private:
  Memory block_;
  size_t used_ = 0;
  size_t size_ = 0;
};

}  // namespace longstride
