// Output heads for drafters, which read only part of a vocabulary's matrix.
#include "runtime/best.h"
#include "runtime/program.h"
#include "runtime/require.h"

namespace longstride {

void Program::shortlisted(View x_view, std::shared_ptr<Matrix> matrix, int common, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  const int panels = matrix->panels();
  require(x.width == matrix->columns() && out.width == panels * kPanel && x_view.buffer != out_view.buffer,
          "shortlisted: widths disagree");
  require(common >= 0 && common <= panels, "shortlisted: the common panels are out of range");
  prepared_.resize(std::max(prepared_.size(), x.capacity * matrix->prepared_bytes()));

  append(kMatmul, [=, this](const Batch& batch) {
    const int rows = out.count(batch);
    if (rows == 0) return;
    std::vector<bool> listed((batch.spans.size() + 1) * panels);  // by any span, then by each
    for (size_t span = 0; span < batch.spans.size(); ++span) {
      for (int32_t panel : batch.spans[span].shortlist) {
        require(panel >= 0 && panel < panels, "a shortlist names no panel");
        listed[panel] = listed[(span + 1) * panels + panel] = true;
      }
    }
    std::vector<int> scored;
    for (int panel = 0; panel < panels; ++panel) {
      if (panel < common || listed[panel]) scored.push_back(panel);
    }

    prepare(*matrix, x, rows);
    for_rows(rows, out.width,
             [&](int row) { std::fill(out[row] + common * kPanel, out[row] + out.width, -INFINITY); });
    const int count = int(scored.size());
    runtime_->pool.run(ceil_div(rows, kRowBlock) * count, [&](int item, int) {
      const int first = item / count * kRowBlock, block = std::min(kRowBlock, rows - first),
                panel = scored[item % count];
      float logits[kRowBlock * kPanel];
      matrix->multiply(panel, &prepared_[first * matrix->prepared_bytes()], block, logits, kPanel,
                       matrix->panel(scored[(item + 1) % count]));
      for (int row = 0; row < block; ++row) {
        if (panel < common || listed[size_t(out.source(batch, first + row).span + 1) * panels + panel]) {
          std::copy_n(logits + row * kPanel, kPanel, out[first + row] + panel * kPanel);
        }
      }
    });
  });
}

void Program::clustered(View x_view, View scores_view, int chosen, std::shared_ptr<Matrix> matrix,
                        std::vector<int32_t> order, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out), scores = rows_like(scores_view, out);
  const int clusters = scores.width, size = out.width / clusters;
  require(x.width == matrix->columns() && out.width == matrix->rows() && order.size() == size_t(out.width),
          "clustered: widths disagree");
  require(out.width % clusters == 0 && chosen >= 1 && chosen <= clusters,
          "clustered: the clusters do not fit");
  for (int32_t token : order) require(token >= 0 && token < out.width, "clustered: a token is out of range");
  prepared_.resize(std::max(prepared_.size(), x.capacity * matrix->prepared_bytes()));

  append(kMatmul, [=, this](const Batch& batch) {
    const int rows = out.count(batch);
    std::vector<int> ranked(size_t(rows) * clusters);
    runtime_->pool.run(rows, [&](int row, int) {
      choose_best(scores[row], clusters, chosen, &ranked[size_t(row) * clusters]);
      matrix->prepare(x[row], &prepared_[row * matrix->prepared_bytes()], 0, 1);
      std::fill_n(out[row], out.width, -INFINITY);
    });
    runtime_->pool.run(rows * chosen, [&](int item, int) {
      const int row = item / chosen, begin = ranked[size_t(row) * clusters + item % chosen] * size;
      float logits[kPanel];
      for (int at = begin; at < begin + size; ++at) {
        if (at == begin || at % kPanel == 0) {
          matrix->multiply(at / kPanel, &prepared_[row * matrix->prepared_bytes()], 1, logits, kPanel,
                           matrix->panel(std::min(at + kPanel, begin + size - 1) / kPanel));
        }
        out[row][order[at]] = logits[at % kPanel];
      }
    });
  });
}

}  // namespace longstride
