// Checks at the edge of native code: whatever Python passes, it gets an exception, not a crash.
#pragma once

#include <stdexcept>

namespace longstride {

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

}  // namespace longstride
