// LoRA adapters: a row that has one gets x A^T B^T, times a scale, added to some of its matrix products.
//
// The update reads the row's own floats and is added to the finished product, so it is the same over every
// weight format, and the base product keeps its bits.
#pragma once

#include <span>
#include <vector>

#include "runtime/batch.h"
#include "runtime/runtime.h"

namespace longstride {

// One adapter's update of one matrix, packed in f16.
class LowRank {
 public:
  // `a` is [rank][columns] and `b` is [rows][rank]. Throws std::invalid_argument unless all are finite.
  LowRank(Runtime& runtime, int rank, std::span<const float> a, std::span<const float> b, double scale);

  static size_t packed_bytes(int rank, int rows, int columns);

  int rank() const { return rank_; }
  int columns() const { return columns_; }
  float factor() const { return factor_; }
  int blocks() const { return ceil_div(rank_, kShrinkRanks); }
  int panels() const { return ceil_div(rows_, kPanel); }
  // The layouts that `Kernels::shrink` and `Kernels::expand` read.
  const Half* block(int index) const { return halves() + index * block_halves(columns_); }
  const Half* panel(int index) const { return block(blocks()) + size_t(index) * rank_ * kPanel; }

 private:
  static size_t block_halves(int columns) { return size_t(round_up(columns, kShrinkInputs)) * kShrinkRanks; }
  Half* halves() const { return reinterpret_cast<Half*>(data_.get()); }

  int rank_;
  int rows_;
  int columns_;
  float factor_;
  Memory data_;
};

// Where an update belongs in a product, which may stack several matrices.
struct Update {
  int adapter;  // from 1
  int first_panel;
  std::shared_ptr<LowRank> weights;
};

// All the adapters' updates of one product.
class Updates {
 public:
  // Throws std::invalid_argument if one does not fit a product of this shape, or if two overlap.
  Updates(const Kernels& kernels, std::vector<Update> updates, int panels, int columns);

  // The most floats that a row shrinks to: its adapter's ranks, side by side.
  int width() const { return width_; }

  // Shrinks each adapted row of `x` into the same row of `shrunk`, whose stride is width().
  void shrink(ThreadPool& pool, std::span<const AdaptedRows> runs, const float* x, size_t x_stride,
              float* shrunk) const;
  // Adds the updates to one panel of the block of rows from `first_row`. `out` is that panel's, at row 0.
  void expand(std::span<const AdaptedRows> runs, int first_row, int panel, const float* shrunk, float* out,
              size_t out_stride) const;

 private:
  // A block or a panel of an update, and the column of `shrunk` at which it starts to write or to read.
  struct Piece {
    const LowRank* weights = nullptr;
    int index = 0;
    int column = 0;
  };
  struct Pieces {
    std::vector<Piece> blocks;
    std::vector<Piece> panels;  // one for each of the product's, or none at all
  };
  const Piece* find(std::vector<Piece> Pieces::* kind, int adapter, int index) const;

  const Kernels& kernels_;
  std::vector<Update> updates_;
  std::vector<Pieces> by_adapter_;
  int width_ = 0;
};

}  // namespace longstride
