// Which instruction sets this processor runs.
#pragma once

#include <string>
#include <vector>

#include "kernels.h"

namespace longstride {

// Fastest first; the last is always the portable one.
std::vector<const Kernels*> supported_kernels();

// Throws std::invalid_argument unless this processor runs `name`.
const Kernels& kernels_named(const std::string& name);

// Sets IEEE rounding and subnormals on this thread while it lives: another library may have changed them.
class StandardFloats {
 public:
  StandardFloats();
  ~StandardFloats();
  StandardFloats(const StandardFloats&) = delete;

 private:
  uint64_t saved_;
};

}  // namespace longstride
