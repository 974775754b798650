// The ops that work a row at a time.
#include <cmath>

#include "runtime/exact_math.h"
#include "runtime/program.h"
#include "runtime/require.h"

namespace longstride {

void Program::embed(std::shared_ptr<Matrix> table, View out_view) {
  const Rows out = rows_of(out_view);
  require(!out.narrowed && out.width == table->columns(), "embed: the output does not fit the table");
  vocabulary_ = std::min(vocabulary_, table->rows());
  append(kOther, [=, this](const Batch& batch) {
    runtime_->pool.run(out.count(batch),
                       [&](int row, int) { table->unpack_row(batch.rows[row].token, out[row]); });
  });
}

void Program::rotations(std::vector<float> frequencies, float magnitude, View out_view, bool anchored,
                        std::vector<int> axes) {
  const Rows out = rows_of(out_view);
  require(!out.narrowed && size_t(out.width) == 2 * frequencies.size(), "rotations: the output does not fit");
  for (float frequency : frequencies)
    require(std::abs(frequency) <= 1024, "rotations: a frequency is too high");
  require(axes.empty() || (axes.size() == frequencies.size() && !anchored), "rotations: the axes do not fit");
  for (int axis : axes) require(axis >= 0 && axis < 3, "rotations: there is no such axis");
  append(kOther, [=, this](const Batch& batch) {
    runtime_->pool.run(out.count(batch), [&](int row, int) {
      const Row& source = batch.rows[row];
      const int in_text = anchored ? batch.spans[source.span].anchor() : source.position;
      for (size_t i = 0; i < frequencies.size(); ++i) {
        const int position = axes.empty() ? in_text : source.axes[axes[i]];
        // The angle is rounded to float, as it was in training.
        const auto [cosine, sine] = exact::rotation(float(position) * frequencies[i]);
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

void Program::rotate(View x_view, View rotations_view, int head_size, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out), angles = rows_like(rotations_view, out);
  require(
      x.width == out.width && angles.width % 2 == 0 && angles.width <= head_size && x.width % head_size == 0,
      "rotate: widths disagree");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width, [&](int row) {
      for (int at = 0; at < out.width; at += head_size) {
        kernels_.rotate(x[row] + at, angles[row], angles.width, out[row] + at);
        for (int i = at + angles.width; i < at + head_size; ++i) out[row][i] = x[row][i];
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

void Program::scale(View x_view, float factor, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(x.width == out.width, "scale: widths disagree");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width,
             [&](int row) { kernels_.scale(x[row], factor, out.width, out[row]); });
  });
}

void Program::scale_by_position(View x_view, float rate, int period, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(x.width == out.width && period >= 1, "scale_by_position: widths disagree, or there is no period");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width, [&](int row) {
      const double factor = 1 + rate * exact::log(1.0 + out.source(batch, row).position / period);
      kernels_.scale(x[row], float(factor), out.width, out[row]);
    });
  });
}

void Program::soft_cap(View x_view, float cap, View out_view) {
  constexpr int kPart = 8192;  // a row of logits is long enough to share among threads
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(x.width == out.width && cap > 0, "soft_cap: widths disagree, or the cap is not positive");
  const int parts = ceil_div(out.width, kPart);
  append(kOther, [=, this](const Batch& batch) {
    runtime_->pool.run(out.count(batch) * parts, [&](int item, int) {
      const int row = item / parts, at = item % parts * kPart;
      kernels_.soft_cap(x[row] + at, cap, std::min(kPart, out.width - at), out[row] + at);
    });
  });
}

Program::Binary Program::gate_kernel(Gate function) const {
  switch (function) {
    case Gate::silu:
      return kernels_.swiglu;
    case Gate::gelu:
      return kernels_.geglu;
    case Gate::sigmoid:
      return kernels_.sigmoid_gate;
    case Gate::clamped_silu:
      return kernels_.clamped_swiglu;
    case Gate::identity:
      return kernels_.multiply;
  }
  __builtin_unreachable();
}

void Program::gated(View gate_view, View up_view, Gate function, View out_view) {
  const Binary kernel = gate_kernel(function);
  if (gate_view.width != 1) return elementwise(kernel, gate_view, up_view, out_view);
  const Rows out = rows_of(out_view), gate = rows_like(gate_view, out), up = rows_like(up_view, out);
  require(up.width == out.width, "gated: widths disagree");
  require(function != Gate::clamped_silu, "gated: a gate of one column must be a factor");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width, [&](int row) {
      float factor = 1;
      kernel(gate[row], &factor, 1, &factor);
      kernels_.scale(up[row], factor, out.width, out[row]);
    });
  });
}

void Program::pick_columns(View x_view, int size, int period, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(size >= 1 && period >= size && out.width % size == 0 &&
              int64_t{out.width / size - 1} * period + size <= x.width && x_view.buffer != out_view.buffer,
          "pick_columns: widths disagree");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width, [&](int row) {
      for (int part = 0; part < out.width / size; ++part) {
        std::copy_n(x[row] + part * period, size, out[row] + part * size);
      }
    });
  });
}

void Program::narrow(View x_view, View out_view) {
  const Rows out = rows_of(out_view), x = rows_of(x_view);
  require(out.narrowed && !x.narrowed && x.width == out.width, "narrow: the output does not fit");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width,
             [&](int row) { std::copy_n(x[batch.wanted_rows[row]], out.width, out[row]); });
  });
}

}  // namespace longstride
