#include "runtime/matrix.h"

#include <algorithm>
#include <chrono>
#include <span>

#include "runtime/require.h"

namespace longstride {

Matrix::Matrix(std::shared_ptr<Runtime> runtime, Format format, int rows, int columns)
    : runtime_(std::move(runtime)), format_(format), rows_(rows), columns_(columns) {
  const size_t bytes = packed_bytes(format, rows, columns);
  const std::lock_guard lock(runtime_->busy);
  data_ = runtime_->weights.take(bytes);
}

size_t Matrix::packed_bytes(Format format, int rows, int columns) {
  constexpr int kLargest = 1 << 24;
  require(rows > 0 && columns > 0 && rows <= kLargest && columns <= kLargest,
          "a matrix must have between 1 and 2^24 rows and columns");
  return size_t(ceil_div(rows, kPanel)) * ceil_div(columns, kGroup) * group_bytes(format);
}

bool Matrix::pack(int first_row, const uint8_t* data, size_t bytes, Dtype dtype) {
  const size_t row_bytes = size_t(columns_) * (dtype == Dtype::f32 ? 4 : 2);
  require(first_row >= 0 && first_row < rows_ && first_row % kPanel == 0, "packing must start at a panel");
  require(bytes % row_bytes == 0 && bytes / row_bytes <= size_t(rows_ - first_row),
          "the data is not a whole number of the matrix's rows");
  const int rows = int(bytes / row_bytes);
  const std::lock_guard lock(runtime_->busy);
  const StandardFloats floats;
  std::atomic<bool> in_range = true;
  runtime_->pool.run(ceil_div(rows, kPanel), [&](int index, int) {
    const SourceRows source{data + index * kPanel * row_bytes, dtype, std::min(kPanel, rows - index * kPanel),
                            columns_};
    uint8_t* packed = data_.get() + (first_row / kPanel + index) * panel_bytes();
    if (!runtime_->kernels.pack_panel(source, format_, packed)) in_range = false;
  });
  return in_range;
}

void Matrix::unpack_row(int row, float* out) const {
  runtime_->kernels.unpack_row(panel(row / kPanel), format_, row % kPanel, columns_, out);
}

double time_reading(Runtime& runtime, const std::vector<std::shared_ptr<Matrix>>& matrices, int streams) {
  require(streams >= 1 && streams <= 16, "streams must be between 1 and 16");
  constexpr size_t kPiece = size_t{2} << 20;
  std::vector<std::span<const uint8_t>> pieces;
  for (const auto& matrix : matrices) {
    const size_t bytes = matrix->panels() * matrix->panel_bytes();
    for (size_t at = 0; at < bytes; at += kPiece) {
      pieces.emplace_back(matrix->panel(0) + at, std::min(kPiece, bytes - at));
    }
  }
  const std::lock_guard lock(runtime.busy);
  const auto start = std::chrono::steady_clock::now();
  runtime.pool.run(int(pieces.size()), [&](int index, int) {
    runtime.kernels.read_memory(pieces[index].data(), pieces[index].size(), streams);
  });
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace longstride
