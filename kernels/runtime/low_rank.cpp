#include "runtime/low_rank.h"

#include <algorithm>
#include <cmath>

#include "runtime/require.h"

namespace longstride {
namespace {

constexpr int kMaxRank = 1 << 12, kMaxSide = 1 << 24;

// The power of two that lifts the largest value near the top of f16's range. Trained updates are small, and
// would otherwise lose bits as subnormals.
int lift_of(std::span<const float> values) {
  float largest = 0;
  for (float value : values) {
    require(std::isfinite(value), "an adapter's weight is not finite");
    largest = std::max(largest, std::abs(value));
  }
  return largest > 0 ? 14 - std::ilogb(largest) : 0;
}

}  // namespace

size_t LowRank::packed_bytes(int rank, int rows, int columns) {
  require(
      rank >= 1 && rank <= kMaxRank && rows >= 1 && rows <= kMaxSide && columns >= 1 && columns <= kMaxSide,
      "an adapter's shape is out of range");
  const size_t a = ceil_div(rank, kShrinkRanks) * block_halves(columns);
  return (a + size_t(round_up(rows, kPanel)) * rank) * sizeof(Half);
}

LowRank::LowRank(Runtime& runtime, int rank, std::span<const float> a, std::span<const float> b, double scale)
    : rank_(rank) {
  require(rank >= 1 && a.size() % rank == 0 && b.size() % rank == 0 &&
              std::max(a.size(), b.size()) / rank <= size_t(kMaxSide),
          "an adapter's matrices do not have its rank");
  rows_ = int(b.size() / rank);
  columns_ = int(a.size() / rank);
  const size_t bytes = packed_bytes(rank, rows_, columns_);
  const StandardFloats floats;
  const int a_lift = lift_of(a), b_lift = lift_of(b);
  factor_ = float(std::ldexp(scale, -a_lift - b_lift));
  require(std::isfinite(factor_), "an adapter's scale is not finite");

  std::vector<float> ordered(bytes / sizeof(Half));
  float* const panels = ordered.data() + blocks() * block_halves(columns_);
  const double a_factor = std::ldexp(1.0, a_lift), b_factor = std::ldexp(1.0, b_lift);
  for (int k = 0; k < rank; ++k) {
    float* to = &ordered[k / kShrinkRanks * block_halves(columns_) + k % kShrinkRanks * kShrinkInputs];
    for (int i = 0; i < columns_; ++i) {
      const int lane = i % kShrinkInputs;
      to[size_t(i - lane) * kShrinkRanks + lane] = float(a[size_t(k) * columns_ + i] * a_factor);
    }
  }
  for (size_t row = 0; row < size_t(rows_); ++row) {
    for (int k = 0; k < rank; ++k)
      panels[(row / kPanel * rank + k) * kPanel + row % kPanel] = float(b[row * rank + k] * b_factor);
  }
  {
    const std::lock_guard lock(runtime.busy);
    data_ = runtime.weights.take(bytes);
  }
  for (size_t at = 0; at < ordered.size(); at += kPanel)
    runtime.kernels.to_halves(&ordered[at], kPanel, halves() + at);
}

Updates::Updates(const Kernels& kernels, std::vector<Update> updates, int panels, int columns)
    : kernels_(kernels), updates_(std::move(updates)) {
  for (const auto& [adapter, first_panel, weights] : updates_) {
    require(adapter >= 1 && adapter <= kMaxAdapters, "an adapter's number is out of range");
    require(weights && weights->columns() == columns && first_panel >= 0 &&
                first_panel <= panels - weights->panels(),
            "an adapter does not fit its matrix");
    by_adapter_.resize(std::max<size_t>(by_adapter_.size(), adapter + 1));
    Pieces& pieces = by_adapter_[adapter];
    pieces.panels.resize(panels);
    const int column = int(pieces.blocks.size()) * kShrinkRanks;
    for (int i = 0; i < weights->panels(); ++i) {
      require(!pieces.panels[first_panel + i].weights, "an adapter updates a panel twice");
      pieces.panels[first_panel + i] = {weights.get(), i, column};
    }
    for (int i = 0; i < weights->blocks(); ++i)
      pieces.blocks.push_back({weights.get(), i, column + i * kShrinkRanks});
    width_ = std::max(width_, int(pieces.blocks.size()) * kShrinkRanks);
  }
}

const Updates::Piece* Updates::find(std::vector<Piece> Pieces::* kind, int adapter, int index) const {
  if (size_t(adapter) >= by_adapter_.size()) return nullptr;
  const std::vector<Piece>& pieces = by_adapter_[adapter].*kind;
  return size_t(index) < pieces.size() && pieces[index].weights ? &pieces[index] : nullptr;
}

void Updates::shrink(ThreadPool& pool, std::span<const AdaptedRows> runs, const float* x, size_t x_stride,
                     float* shrunk) const {
  size_t blocks = 0;
  for (const AdaptedRows& run : runs) {
    if (size_t(run.adapter) < by_adapter_.size())
      blocks = std::max(blocks, by_adapter_[run.adapter].blocks.size());
  }
  pool.run(int(runs.size() * blocks), [&](int item, int) {
    const AdaptedRows& run = runs[item / blocks];
    if (const Piece* piece = find(&Pieces::blocks, run.adapter, int(item % blocks))) {
      const LowRank& weights = *piece->weights;
      kernels_.shrink(weights.block(piece->index), weights.columns(), weights.factor(),
                      x + run.first * x_stride, x_stride, run.count,
                      shrunk + size_t(run.first) * width_ + piece->column, width_);
    }
  });
}

void Updates::expand(std::span<const AdaptedRows> runs, int first_row, int panel, const float* shrunk,
                     float* out, size_t out_stride) const {
  for (const AdaptedRows& run : runs) {
    if (run.first < first_row || run.first >= first_row + kRowBlock) continue;
    if (const Piece* piece = find(&Pieces::panels, run.adapter, panel)) {
      kernels_.expand(piece->weights->panel(piece->index), piece->weights->rank(),
                      shrunk + size_t(run.first) * width_ + piece->column, width_, run.count,
                      out + run.first * out_stride, out_stride);
    }
  }
}

}  // namespace longstride
