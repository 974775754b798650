// A packed weight matrix.
#pragma once

#include "runtime/runtime.h"

namespace longstride {

class Matrix {
 public:
  // Zeros, with the rows rounded up to whole panels.
  Matrix(std::shared_ptr<Runtime> runtime, Format format, int rows, int columns);

  static size_t packed_bytes(Format format, int rows, int columns);

  // Fills rows from `first_row`, which starts a panel, with row-major `data`.
  // Returns false if a weight is not finite, or too large for the format.
  bool pack(int first_row, const uint8_t* data, size_t bytes, Dtype dtype);

  void unpack_row(int row, float* out) const;

  Format format() const { return format_; }
  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int panels() const { return ceil_div(rows_, kPanel); }
  size_t panel_bytes() const { return packed_bytes(format_, kPanel, columns_); }
  const uint8_t* panel(int index) const { return data_.get() + index * panel_bytes(); }

 private:
  std::shared_ptr<Runtime> runtime_;
  Format format_;
  int rows_;
  int columns_;
  Memory data_;
};

// Seconds for the runtime's threads to read every byte of `matrices` once, each as `streams` runs.
double time_reading(Runtime& runtime, const std::vector<std::shared_ptr<Matrix>>& matrices, int streams);

}  // namespace longstride
