// Resizes pictures as Pillow does, since models were trained on its results, with the same bytes everywhere.
#pragma once

#include <cstdint>

namespace longstride {

enum class Filter { bilinear, bicubic, lanczos };

// Rows of pixels with three channels each, and no gap between rows.
template <class Byte>
struct Pixels {
  Byte* data;
  int height;
  int width;
};

// Filters along the rows and then down the columns, rounding to bytes after each. A side that keeps its
// length is left alone.
void resize(Pixels<const uint8_t> from, Filter filter, Pixels<uint8_t> to);

}  // namespace longstride
