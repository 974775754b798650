// Matrix products: threads split the output channels, never a sum.
#include <algorithm>

#include "runtime/program.h"
#include "runtime/require.h"

namespace longstride {

// Leaves the block of rows from row r at activations_[r * groups].
void Program::quantize(const Rows& x, int rows, Format format) {
  // Split by columns: rows interleave in the output, so threads on different rows would share cache lines.
  constexpr int kGroupsPerItem = 64;
  const int groups = ceil_div(x.width, kGroup);
  const int each = std::max(4, kGroupsPerItem / std::min(rows, kRowBlock));
  const int parts = ceil_div(groups, each);
  runtime_->pool.run(ceil_div(rows, kRowBlock) * parts, [&](int item, int) {
    const int first = item / parts * kRowBlock, count = std::min(kRowBlock, rows - first);
    const int group = item % parts * each, width = std::min(each * kGroup, x.width - group * kGroup);
    Activations* out = activations_.data() + size_t(first) * groups + size_t(group) * count;
    for (int row = 0; row < count; ++row) {
      kernels_.quantize(x[first + row] + group * kGroup, width, format, out + row, count);
    }
  });
}

// What `thread` will most likely multiply after `item`: the rest of its own share, and then its share
// of the next product.
const uint8_t* Program::next_panel(size_t product, int blocks, int item, int thread) const {
  const ThreadPool& pool = runtime_->pool;
  const Matrix& matrix = *multiplied_[product];
  const int items = blocks * matrix.panels();
  if (item >= pool.share_start(items, thread) && item + 1 < pool.share_start(items, thread + 1)) {
    return matrix.panel((item + 1) % matrix.panels());
  }
  const Matrix& next = *multiplied_[(product + 1) % multiplied_.size()];
  const int first = pool.share_start(blocks * next.panels(), thread) % next.panels();
  return (next.panels() - first) * next.panel_bytes() >= matrix.panel_bytes() ? next.panel(first) : nullptr;
}

void Program::linear(View x_view, std::shared_ptr<Matrix> matrix, std::vector<float> bias, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(x.width == matrix->columns() && out.width == matrix->panels() * kPanel, "linear: widths disagree");
  require(bias.empty() || bias.size() == size_t(out.width), "linear: the bias does not fit");
  require(x_view.buffer != out_view.buffer, "linear: the output would overwrite the input");
  const Format format = matrix->format();
  const size_t groups = ceil_div(x.width, kGroup);

  if (format != Format::bf16) {
    activations_.resize(std::max(activations_.size(), groups * x.capacity));
    append(kOther, [=, this](const Batch& batch) {
      if (x.count(batch) > 0) quantize(x, x.count(batch), format);
    });
  }
  const size_t product = multiplied_.size();
  multiplied_.push_back(matrix);
  append(kMatmul, [=, this](const Batch& batch) {
    const int rows = out.count(batch), panels = matrix->panels();
    // Blocks of rows are the outer loop: a block's activations stay in L2 while the weights
    // stream past.
    runtime_->pool.run(ceil_div(rows, kRowBlock) * panels, [&](int item, int thread) {
      const int first = item / panels * kRowBlock, count = std::min(kRowBlock, rows - first);
      const uint8_t* panel = matrix->panel(item % panels);
      const int channel = item % panels * kPanel;
      float* to = out[first] + channel;
      if (format == Format::bf16) {
        kernels_.multiply_bf16(panel, x.width, x[first], x.stride, count, to, out.stride);
      } else {
        kernels_.multiply_quantized(panel, format, x.width, &activations_[first * groups], count, to,
                                    out.stride, next_panel(product, ceil_div(rows, kRowBlock), item, thread));
      }
      for (int row = 0; row < count && !bias.empty(); ++row, to += out.stride) {
        kernels_.add(to, &bias[channel], kPanel, to);
      }
    });
  });
}

}  // namespace longstride
