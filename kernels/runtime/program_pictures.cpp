// The ops of vision encoders, and the one that puts their results into a prompt.
#include <algorithm>

#include "runtime/program.h"
#include "runtime/require.h"

namespace longstride {

void Program::place_pictures(View vectors_view, View out_view) {
  const Rows out = rows_of(out_view), vectors = rows_like(vectors_view, out);
  require(!out.narrowed && vectors.width == out.width && vectors_view.buffer != out_view.buffer,
          "place_pictures: the vectors do not fit");
  append(kOther, [=](const Batch& batch) {
    for (int row = 0; row < out.count(batch); ++row) {
      if (batch.rows[row].grid_end) std::copy_n(vectors[row], out.width, out[row]);
    }
  });
}

void Program::merge_patches(View x_view, int side, bool mean, View out_view) {
  const Rows out = rows_of(out_view), x = rows_of(x_view);
  require(side >= 1 && side <= 64 && out.narrowed && !x.narrowed &&
              out.width == int64_t{x.width} * (mean ? 1 : side * side),
          "merge_patches: the output does not fit");
  append(kOther, [=, this](const Batch& batch) {
    require(batch.spans.size() == 1 && batch.spans[0].grids.size() == 1, "merge_patches: it takes one grid");
    const Grid grid = batch.spans[0].grids[0];
    const int across = grid.columns / side;
    require(grid.slots() == x.count(batch) && out.count(batch) == grid.rows / side * across,
            "merge_patches: the rows do not fit the grid");
    for_rows(out.count(batch), x.width * side * side, [&](int row) {
      const int corner = (row / across * grid.columns + row % across) * side;
      for (int i = 0; i < side * side; ++i) {
        const float* patch = x[corner + i / side * grid.columns + i % side];
        if (mean && i > 0) {
          kernels_.add(out[row], patch, x.width, out[row]);
        } else {
          std::copy_n(patch, x.width, out[row] + size_t(i) * x.width);
        }
      }
      if (mean) kernels_.scale(out[row], 1.0f / float(side * side), x.width, out[row]);
    });
  });
}

void Program::clamp(View x_view, float low, float high, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(x.width == out.width && low <= high, "clamp: widths disagree, or the bounds are out of order");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width, [&](int row) {
      std::transform(x[row], x[row] + x.width, out[row],
                     [=](float value) { return std::min(std::max(value, low), high); });
    });
  });
}

void Program::shift_columns(View x_view, std::vector<float> shifts, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(x.width == out.width && shifts.size() == size_t(x.width), "shift_columns: widths disagree");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width,
             [&](int row) { kernels_.add(x[row], shifts.data(), out.width, out[row]); });
  });
}

}  // namespace longstride
