// Matrix products: threads split the output channels, never a sum.
#include <algorithm>

#include "runtime/program.h"
#include "runtime/require.h"

namespace longstride {

// Leaves the block of rows from row r at prepared_[r * matrix.prepared_bytes()].
void Program::prepare(const Matrix& matrix, const Rows& x, int rows) {
  // Split by columns: rows interleave in the output, so threads on different rows would share cache lines.
  constexpr int kGroupsPerItem = 64;
  const int each = round_up(kGroupsPerItem / std::min(rows, kRowBlock), kSuperGroups);
  const int parts = ceil_div(matrix.groups(), each);
  runtime_->pool.run(ceil_div(rows, kRowBlock) * parts, [&](int item, int) {
    const int first = item / parts * kRowBlock, count = std::min(kRowBlock, rows - first);
    uint8_t* block = &prepared_[first * matrix.prepared_bytes()];
    for (int row = 0; row < count; ++row)
      matrix.prepare(x[first + row], block, row, count, item % parts * each, each);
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

void Program::linear(View x_view, std::shared_ptr<Matrix> matrix, std::vector<float> bias, View out_view,
                     std::vector<Update> given) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(x.width == matrix->columns() && out.width == matrix->panels() * kPanel, "linear: widths disagree");
  require(bias.empty() || bias.size() == size_t(out.width), "linear: the bias does not fit");
  require(x_view.buffer != out_view.buffer, "linear: the output would overwrite the input");

  prepared_.resize(std::max(prepared_.size(), x.capacity * matrix->prepared_bytes()));
  append(kOther, [=, this](const Batch& batch) {
    if (x.count(batch) > 0) prepare(*matrix, x, x.count(batch));
  });
  const auto updates = given.empty()
                           ? nullptr
                           : std::make_shared<Updates>(kernels_, std::move(given), matrix->panels(), x.width);
  if (updates) shrunk_.resize(std::max(shrunk_.size(), size_t(x.capacity) * updates->width()));
  constexpr int kBlocksPerTurn = 256 / kRowBlock;  // a few milliseconds of an encoder's largest product
  const size_t product = multiplied_.size();
  multiplied_.push_back(matrix);
  append(kMatmul, [=, this](const Batch& batch) {
    const int rows = out.count(batch), panels = matrix->panels();
    if (updates) updates->shrink(runtime_->pool, x.adapted(batch), x.data, x.stride, shrunk_.data());
    // Blocks of rows are the outer loop: a block's activations stay in L2 while the weights
    // stream past.
    in_turns(batch, ceil_div(rows, kRowBlock), kBlocksPerTurn, [&](int first_block, int blocks) {
      runtime_->pool.run(blocks * panels, [&](int item, int thread) {
        const int first = (first_block + item / panels) * kRowBlock,
                  count = std::min(kRowBlock, rows - first);
        const int channel = item % panels * kPanel;
        float* to = out[first] + channel;
        matrix->multiply(item % panels, &prepared_[first * matrix->prepared_bytes()], count, to, out.stride,
                         next_panel(product, blocks, item, thread));
        for (int row = 0; row < count && !bias.empty(); ++row, to += out.stride) {
          kernels_.add(to, &bias[channel], kPanel, to);
        }
        if (updates)
          updates->expand(out.adapted(batch), first, item % panels, shrunk_.data(), out.data + channel,
                          out.stride);
      });
    });
  });
}

}  // namespace longstride
