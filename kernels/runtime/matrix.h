// A packed weight matrix.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "runtime/runtime.h"

namespace longstride {

// Some bits of every code: those of packed column i start at bit positions[i] of its row, counting from
// the low bit of the first byte, and lie within one 32-bit word.
struct BitField {
  int bits;
  std::span<const int32_t> positions;
};

// Where a row's scaling lies among its codes, as in GGUF's blocks. Spans follow one another in each list.
struct InlineScaling {
  std::span<const int32_t> halves;  // the first bit of each
  std::vector<BitField> fields;     // of each byte of the words, up to the last that a group uses
  int shift;                        // added to each of those bytes, which wraps
};

// Rows that a checkpoint has already quantised.
struct QuantizedRows {
  int rows;
  std::span<const uint8_t> codes;    // [row][any bytes]
  std::vector<BitField> fields;      // from a code's low bits up
  int shift;                         // added to every code, which wraps
  std::span<const uint8_t> scaling;  // [row][span][the layout's halves, then its words], unless it is inline
  std::optional<InlineScaling> inline_scaling = {};
};

class Matrix {
 public:
  // Zeros, with the rows rounded up to whole panels. If there is an `order`, packed column i multiplies
  // input order[i], or zero where that is -1; it names each input once.
  Matrix(std::shared_ptr<Runtime> runtime, Layout layout, int rows, int columns,
         std::vector<int32_t> order = {});

  static size_t packed_bytes(Layout layout, int rows, int packed_columns);

  // Fills rows from `first_row`, which starts a panel, with row-major `data`. Only for plain layouts.
  // Returns false if a weight is not finite, or too large for the format.
  bool pack(int first_row, const uint8_t* data, size_t bytes, Dtype dtype);
  // Fills rows that a checkpoint has already quantised, and rounds nothing.
  // Returns false if a scale is not finite, or too large for products to bear.
  bool pack_quantized(int first_row, const QuantizedRows& source);

  void unpack_row(int row, float* out) const;

  // A product in any layout: `prepare` each of up to kRowBlock rows into a block of
  // rows * prepared_bytes(), aligned for floats, and then `multiply` each panel by that block.
  size_t prepared_bytes() const { return ceil_div(packed_columns(), piece_columns()) * piece_bytes(); }
  // Makes `x` row `row` of the block's `rows`. Threads may share a row by its groups, in runs that start at
  // multiples of kSuperGroups.
  void prepare(const float* x, uint8_t* block, int row, int rows, int first_group = 0,
               int most_groups = kLargest) const;
  // Writes out[row][32]. `next_panel`, if any, is prefetched, and must be readable for panel_bytes().
  void multiply(int index, const uint8_t* block, int rows, float* out, size_t out_stride,
                const uint8_t* next_panel = nullptr) const;

  int rows() const { return rows_; }
  int columns() const { return columns_; }
  int groups() const { return ceil_div(packed_columns(), kGroup); }
  int panels() const { return ceil_div(rows_, kPanel); }
  size_t panel_bytes() const { return panel_bytes_; }
  const uint8_t* panel(int index) const { return data_.get() + index * panel_bytes_; }

 private:
  static constexpr int kLargest = 1 << 24;

  int packed_columns() const { return order_.empty() ? columns_ : int(order_.size()); }
  // A prepared block is [piece][row], where a piece is a superblock or a group.
  int piece_columns() const { return layout_.superblocks() ? kSuperblock : kGroup; }
  size_t piece_bytes() const {
    if (layout_.superblocks()) return sizeof(SuperActivations);
    return traits(layout_.format).integer ? sizeof(Activations) : kGroup * sizeof(float);
  }
  void require_rows(int first_row, size_t rows) const;

  std::shared_ptr<Runtime> runtime_;
  Layout layout_;
  int rows_;
  int columns_;
  std::vector<int32_t> order_;
  size_t panel_bytes_;
  Memory data_;
};

// Seconds for the runtime's threads to read every byte of `matrices` once, each as `streams` runs.
double time_reading(Runtime& runtime, const std::vector<std::shared_ptr<Matrix>>& matrices, int streams);

}  // namespace longstride
