#include "runtime/matrix.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "runtime/require.h"

namespace longstride {

namespace {

bool names_each_once(const std::vector<int32_t>& order, int columns) {
  std::vector<bool> seen(columns);
  for (int32_t input : order) {
    if (input == -1) continue;
    if (input < 0 || input >= columns || seen[input]) return false;
    seen[input] = true;
  }
  return std::ranges::find(seen, false) == seen.end();
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Runtime> runtime, Layout layout, int rows, int columns,
               std::vector<int32_t> order)
    : runtime_(std::move(runtime)),
      layout_(layout),
      rows_(rows),
      columns_(columns),
      order_(std::move(order)) {
  const size_t bytes = packed_bytes(layout, rows, packed_columns());
  require(columns > 0 && columns <= packed_columns() && (order_.empty() || names_each_once(order_, columns)),
          "the order must name each input once");
  panel_bytes_ = bytes / panels();
  data_ = runtime_->weights.take(bytes);
}

size_t Matrix::packed_bytes(Layout layout, int rows, int packed_columns) {
  require(rows > 0 && packed_columns > 0 && rows <= kLargest && packed_columns <= kLargest,
          "a matrix must have between 1 and 2^24 rows and columns");
  require(layout.span > 0 && layout.span <= kLargest && layout.exists(), "there is no such layout");
  require(!layout.superblocks() || packed_columns % kSuperblock == 0,
          "the columns are not whole superblocks");
  return ceil_div(rows, kPanel) * layout.values_at(ceil_div(packed_columns, kGroup));
}

void Matrix::require_rows(int first_row, size_t rows) const {
  require(first_row >= 0 && first_row < rows_ && first_row % kPanel == 0, "packing must start at a panel");
  require(rows <= size_t(rows_ - first_row), "the data has more rows than the matrix");
}

bool Matrix::pack(int first_row, const uint8_t* data, size_t bytes, Dtype dtype) {
  const size_t row_bytes = size_t(columns_) * (dtype == Dtype::f32 ? 4 : 2);
  require(traits(layout_.format).rounds && layout_.plain() && order_.empty(),
          "floats are packed only into plain layouts");
  require(bytes % row_bytes == 0, "the data is not a whole number of the matrix's rows");
  require_rows(first_row, bytes / row_bytes);
  const int rows = int(bytes / row_bytes);
  const std::lock_guard lock(runtime_->busy);
  const StandardFloats floats;
  std::atomic<bool> in_range = true;
  runtime_->pool.run(ceil_div(rows, kPanel), [&](int index, int) {
    const SourceRows source{data + index * kPanel * row_bytes, dtype, std::min(kPanel, rows - index * kPanel),
                            columns_};
    uint8_t* packed = data_.get() + (first_row / kPanel + index) * panel_bytes();
    if (!runtime_->kernels.pack_panel(source, layout_.format, packed)) in_range = false;
  });
  return in_range;
}

void Matrix::unpack_row(int row, float* out) const {
  runtime_->kernels.unpack_row(panel(row / kPanel), layout_, row % kPanel, packed_columns(),
                               order_.empty() ? nullptr : order_.data(), out);
}

void Matrix::prepare(const float* x, uint8_t* block, int row, int rows, int first_group,
                     int most_groups) const {
  const int end = std::min(packed_columns(), (first_group + most_groups) * kGroup);
  const bool quantized = traits(layout_.format).integer;
  const int piece = piece_columns();
  const int each = quantized && !layout_.superblocks() && order_.empty() ? kLargest : piece;
  for (int at = first_group * kGroup; at < end; at += each) {
    const int count = std::min(each, end - at);
    uint8_t* to = block + (size_t(at / piece) * rows + row) * piece_bytes();
    float gathered[kSuperblock];
    for (int i = 0; i < count && !order_.empty(); ++i)
      gathered[i] = order_[at + i] < 0 ? 0 : x[order_[at + i]];
    const float* from = order_.empty() ? x + at : gathered;
    if (layout_.superblocks()) {
      runtime_->kernels.quantize_super(from, layout_.format, reinterpret_cast<SuperActivations*>(to));
    } else if (quantized) {
      runtime_->kernels.quantize(from, count, layout_.format, reinterpret_cast<Activations*>(to), rows);
    } else {
      std::memcpy(to, from, count * sizeof(float));
    }
  }
}

void Matrix::multiply(int index, const uint8_t* block, int rows, float* out, size_t out_stride,
                      const uint8_t* next_panel) const {
  const Kernels& kernels = runtime_->kernels;
  if (layout_.superblocks()) {
    return kernels.multiply_super(panel(index), layout_.format, packed_columns(),
                                  reinterpret_cast<const SuperActivations*>(block), rows, out, out_stride,
                                  next_panel);
  }
  with_format(layout_.format, [&]<Format kFormat>() {
    if constexpr (traits(kFormat).integer) {
      kernels.multiply_quantized(panel(index), layout_, packed_columns(),
                                 reinterpret_cast<const Activations*>(block), rows, out, out_stride,
                                 next_panel);
    } else {
      static_assert(kFormat == Format::bf16);
      kernels.multiply_bf16(panel(index), packed_columns(), reinterpret_cast<const float*>(block), rows, out,
                            out_stride);
    }
  });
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
