// A mixture of experts. Rows are grouped by expert, so that each expert's weights are read once a pass.
// A row then adds its experts' results in its own order of preference, whoever else chose them.
#include <numeric>

#include "runtime/program.h"
#include "runtime/require.h"

namespace longstride {

// Shared by a program's layers. A pick is one row's choice of one expert, numbered row * chosen + rank.
struct ExpertScratch {
  struct Block {
    int expert;
    int first;  // in `sorted`
    int count;
  };

  std::vector<int> order;   // for each thread, room to rank the experts
  std::vector<float> keys;  // and to hold what they are ranked by
  std::vector<int> experts;
  std::vector<float> weights;
  std::vector<int> sorted;  // picks, by expert
  std::vector<int> places;  // of each pick in `sorted`
  std::vector<Block> blocks;
  std::vector<uint8_t> prepared;
  std::vector<float> inner, ups, results;  // a row for each of `sorted`

  void group_picks() {
    sorted.resize(experts.size());
    places.resize(experts.size());
    std::iota(sorted.begin(), sorted.end(), 0);
    std::stable_sort(sorted.begin(), sorted.end(), [&](int a, int b) { return experts[a] < experts[b]; });
    blocks.clear();
    for (int place = 0; place < int(sorted.size()); ++place) {
      const int expert = experts[sorted[place]];
      if (blocks.empty() || blocks.back().expert != expert || blocks.back().count == kRowBlock) {
        blocks.push_back({expert, place, 0});
      }
      ++blocks.back().count;
      places[sorted[place]] = place;
    }
  }

  // out[place] = matrix_of(its expert) times input(place). Returns the stride of `out`.
  template <class MatrixOf, class Input>
  size_t multiply(ThreadPool& pool, const MatrixOf& matrix_of, const Input& input, std::vector<float>& out) {
    const int panels = matrix_of(0).panels(), count = int(blocks.size());
    const size_t stride = size_t(panels) * kPanel;
    size_t row_bytes = 0;
    for (Block block : blocks) row_bytes = std::max(row_bytes, matrix_of(block.expert).prepared_bytes());
    prepared.resize(std::max(prepared.size(), sorted.size() * row_bytes));
    out.resize(std::max(out.size(), sorted.size() * stride));

    pool.run(count, [&](int item, int) {
      const Block block = blocks[item];
      for (int row = 0; row < block.count; ++row) {
        matrix_of(block.expert)
            .prepare(input(block.first + row), &prepared[block.first * row_bytes], row, block.count);
      }
    });
    pool.run(count * panels, [&](int item, int) {
      const Block block = blocks[item / panels];
      const Matrix &matrix = matrix_of(block.expert),
                   &next = matrix_of(blocks[(item + 1) / panels % count].expert);
      matrix.multiply(item % panels, &prepared[block.first * row_bytes], block.count,
                      &out[block.first * stride + item % panels * kPanel], stride,
                      next.panel_bytes() >= matrix.panel_bytes() ? next.panel((item + 1) % panels) : nullptr);
    });
    return stride;
  }
};

void Program::mix_experts(View x_view, View scores_view, Routing routing, std::vector<Expert> experts,
                          Gate function, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out), scores = rows_like(scores_view, out);
  const int count = scores.width, chosen = routing.chosen;
  require(routing.is_sound() && int(experts.size()) == count && routing.count() == count,
          "mix_experts: the counts of experts disagree");
  for (const Expert& expert : experts)
    require(expert.gate_up && expert.down, "mix_experts: a matrix is missing");
  const bool apart = experts[0].up != nullptr;
  const int inner = experts[0].down->columns(), up = apart ? 0 : round_up(inner, kPanel);
  for (const Expert& expert : experts) {
    require(expert.gate_up->columns() == x.width && expert.gate_up->rows() == up + inner &&
                expert.down->columns() == inner && expert.down->rows() == out.width,
            "mix_experts: widths disagree");
    require(expert.up ? apart && expert.up->columns() == x.width && expert.up->rows() == inner : !apart,
            "mix_experts: the up projections disagree");
    require(expert.bias.empty() || int(expert.bias.size()) == 2 * inner + out.width,
            "mix_experts: a bias does not fit");
  }
  const Binary gate = gate_kernel(function);
  if (!expert_scratch_) expert_scratch_ = std::make_shared<ExpertScratch>();

  append(kMatmul, [=, this](const Batch& batch) {
    ExpertScratch& s = *expert_scratch_;
    ThreadPool& pool = runtime_->pool;
    const int rows = out.count(batch);
    s.order.resize(size_t(pool.threads()) * count);
    s.keys.resize(s.order.size());
    s.experts.resize(size_t(rows) * chosen);
    s.weights.resize(s.experts.size());
    pool.run(rows, [&](int row, int thread) {
      routing.route(scores[row], &s.order[size_t(thread) * count], &s.keys[size_t(thread) * count],
                    &s.experts[row * chosen], &s.weights[row * chosen]);
    });
    s.group_picks();

    const auto input = [&](int place) { return x[s.sorted[place] / chosen]; };
    const size_t inner_stride = s.multiply(
        pool, [&](int expert) -> const Matrix& { return *experts[expert].gate_up; }, input, s.inner);
    if (apart)
      s.multiply(pool, [&](int expert) -> const Matrix& { return *experts[expert].up; }, input, s.ups);
    const size_t stride = s.multiply(
        pool, [&](int expert) -> const Matrix& { return *experts[expert].down; },
        [&](int place) {
          float* values = &s.inner[place * inner_stride];
          float* ups = apart ? &s.ups[place * inner_stride] : values + up;
          if (const std::vector<float>& bias = experts[s.experts[s.sorted[place]]].bias; !bias.empty()) {
            kernels_.add(values, &bias[0], inner, values);
            kernels_.add(ups, &bias[inner], inner, ups);
          }
          gate(values, ups, inner, values);
          return values;
        },
        s.results);

    for_rows(rows, out.width * chosen, [&](int row) {
      for (int pick = row * chosen; pick < (row + 1) * chosen; ++pick) {
        float* result = &s.results[s.places[pick] * stride];
        if (const std::vector<float>& bias = experts[s.experts[pick]].bias; !bias.empty())
          kernels_.add(result, &bias[2 * inner], out.width, result);
        kernels_.scale(result, s.weights[pick], out.width, pick == row * chosen ? out[row] : result);
        if (pick > row * chosen) kernels_.add(out[row], result, out.width, out[row]);
      }
    });
  });
}

}  // namespace longstride
