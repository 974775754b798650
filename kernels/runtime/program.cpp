// The executor, and the ops that work a row at a time.
#include "runtime/program.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "runtime/exact_math.h"
#include "runtime/require.h"

namespace longstride {

Program::Program(std::shared_ptr<Runtime> runtime, std::shared_ptr<KvStore> store, int max_rows,
                 int max_wanted)
    : runtime_(std::move(runtime)),
      kernels_(runtime_->kernels),
      store_(std::move(store)),
      max_rows_(max_rows),
      max_wanted_(max_wanted) {
  require(max_wanted >= 1 && max_wanted <= max_rows && max_rows <= 1 << 14,
          "the row limits are out of range");
}

bool Program::run(std::vector<Span> spans) {
  using Clock = std::chrono::steady_clock;
  const Batch batch(std::move(spans), *store_, vocabulary_);
  require(int(batch.rows.size()) <= max_rows_ && int(batch.wanted_rows.size()) <= max_wanted_,
          "the batch has more rows than the program allows");
  const std::lock_guard lock(runtime_->busy);
  const StandardFloats floats;
  seconds_.fill(0);
  auto start = Clock::now();
  for (const Op& op : ops_) {
    if (abandoned_) return false;
    op.run(batch);
    const auto end = Clock::now();
    seconds_[op.phase] += std::chrono::duration<double>(end - start).count();
    start = end;
  }
  return true;
}

int Program::add_buffer(int width, bool narrowed) {
  require(width >= 1 && width <= 1 << 26, "a buffer's width is out of range");
  // An odd number of cache lines, so that a column's rows fall in different cache sets.
  constexpr size_t kLineFloats = kLine / sizeof(float);
  const size_t stride = (ceil_div<size_t>(width, kLineFloats) | 1) * kLineFloats;
  const int capacity = narrowed ? max_wanted_ : max_rows_;
  Memory memory = reserve_memory(capacity * stride * sizeof(float));
  buffers_.push_back({memory, {reinterpret_cast<float*>(memory.get()), stride, width, capacity, narrowed}});
  return int(buffers_.size()) - 1;
}

Program::Rows Program::rows_of(View view) const {
  require(view.buffer >= 0 && view.buffer < int(buffers_.size()), "a view names no buffer");
  Rows rows = buffers_[view.buffer].rows;
  require(view.start >= 0 && view.width >= 1 && view.width <= rows.width - view.start,
          "a view is outside its buffer");
  rows.data += view.start;
  rows.width = view.width;
  return rows;
}

Program::Rows Program::rows_like(View view, const Rows& out) const {
  const Rows rows = rows_of(view);
  require(rows.narrowed == out.narrowed, "an op mixes narrowed rows with all rows");
  return rows;
}

template <class Work>
void Program::for_rows(int rows, int width, const Work& work) {
  constexpr int kFloatsPerItem = 4096;  // about the microsecond that handing out an item costs
  const int each = ceil_div(kFloatsPerItem, width);
  runtime_->pool.run(ceil_div(rows, each), [&](int item, int) {
    for (int row = item * each; row < std::min(rows, (item + 1) * each); ++row) work(row);
  });
}

void Program::embed(std::shared_ptr<Matrix> table, View out_view) {
  const Rows out = rows_of(out_view);
  require(!out.narrowed && out.width == table->columns(), "embed: the output does not fit the table");
  vocabulary_ = std::min(vocabulary_, table->rows());
  append(kOther, [=, this](const Batch& batch) {
    runtime_->pool.run(out.count(batch),
                       [&](int row, int) { table->unpack_row(batch.rows[row].token, out[row]); });
  });
}

void Program::rotations(std::vector<float> frequencies, float magnitude, View out_view) {
  const Rows out = rows_of(out_view);
  require(!out.narrowed && size_t(out.width) == 2 * frequencies.size(), "rotations: the output does not fit");
  for (float frequency : frequencies)
    require(std::abs(frequency) <= 1024, "rotations: a frequency is too high");
  append(kOther, [=, this](const Batch& batch) {
    runtime_->pool.run(out.count(batch), [&](int row, int) {
      for (size_t i = 0; i < frequencies.size(); ++i) {
        // The angle is rounded to float, as it was in training.
        const auto [cosine, sine] = exact::rotation(float(batch.rows[row].position) * frequencies[i]);
        out[row][i] = float(cosine) * magnitude;
        out[row][frequencies.size() + i] = float(sine) * magnitude;
      }
    });
  });
}

void Program::rms_norm(View x_view, std::vector<float> weight, float epsilon, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(x.width == out.width && !weight.empty() && x.width % weight.size() == 0,
          "rms_norm: widths disagree");
  const int size = int(weight.size());
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width, [&](int row) {
      for (int at = 0; at < out.width; at += size) {
        kernels_.rms_norm(x[row] + at, weight.data(), size, epsilon, out[row] + at);
      }
    });
  });
}

void Program::rotate(View x_view, View rotations_view, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out), angles = rows_like(rotations_view, out);
  require(x.width == out.width && angles.width % 2 == 0 && x.width % angles.width == 0,
          "rotate: widths disagree");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width, [&](int row) {
      for (int at = 0; at < out.width; at += angles.width) {
        kernels_.rotate(x[row] + at, angles[row], angles.width, out[row] + at);
      }
    });
  });
}

void Program::elementwise(Binary kernel, View a_view, View b_view, View out_view) {
  const Rows out = rows_of(out_view), a = rows_like(a_view, out), b = rows_like(b_view, out);
  require(a.width == out.width && b.width == out.width, "an elementwise op's widths disagree");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width, [&](int row) { kernel(a[row], b[row], out.width, out[row]); });
  });
}

void Program::add(View a, View b, View out) { elementwise(kernels_.add, a, b, out); }
void Program::swiglu(View gate, View up, View out) { elementwise(kernels_.swiglu, gate, up, out); }

void Program::narrow(View x_view, View out_view) {
  const Rows out = rows_of(out_view), x = rows_of(x_view);
  require(out.narrowed && !x.narrowed && x.width == out.width, "narrow: the output does not fit");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width,
             [&](int row) { std::copy_n(x[batch.wanted_rows[row]], out.width, out[row]); });
  });
}

}  // namespace longstride
