// The ops of encoders, whose spans are whole sequences.
#include <algorithm>

#include "runtime/program.h"
#include "runtime/require.h"

namespace longstride {

void Program::layer_norm(View x_view, std::vector<float> weight, std::vector<float> bias, float epsilon,
                         View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(x.width == out.width && weight.size() == size_t(x.width) && bias.size() == weight.size(),
          "layer_norm: widths disagree");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width, [&](int row) {
      kernels_.layer_norm(x[row], weight.data(), bias.data(), out.width, epsilon, out[row]);
    });
  });
}

void Program::activate(View x_view, Activation function, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(x.width == out.width, "activate: widths disagree");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width,
             [&](int row) { kernels_.activate(x[row], function, out.width, out[row]); });
  });
}

void Program::scale_columns(View x_view, std::vector<float> factors, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  require(x.width == out.width && factors.size() == size_t(x.width), "scale_columns: widths disagree");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width,
             [&](int row) { kernels_.multiply(x[row], factors.data(), out.width, out[row]); });
  });
}

void Program::add_table_rows(View x_view, View indices_view, std::vector<float> table, View out_view) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out), indices = rows_like(indices_view, out);
  require(x.width == out.width && indices.width == 1 && table.size() % out.width == 0,
          "add_table_rows: widths disagree");
  append(kOther, [=, this](const Batch& batch) {
    for (int row = 0; row < out.count(batch); ++row) {
      require(*indices[row] >= 0 && *indices[row] < double(table.size() / out.width),
              "add_table_rows: an index is outside the table");
    }
    for_rows(out.count(batch), out.width, [&](int row) {
      kernels_.add(x[row], &table[size_t(*indices[row]) * out.width], out.width, out[row]);
    });
  });
}

void Program::attend_spans(View queries_view, View keys_view, View values_view, int head_size, float scale,
                           int before, int after, std::vector<float> bias, View out_view) {
  constexpr int kFar = 1 << 24;  // past any span, and far from overflow
  const Rows out = rows_of(out_view), queries = rows_like(queries_view, out);
  const Rows keys = rows_of(keys_view), values = rows_like(values_view, keys);
  require(head_size >= 1 && !keys.narrowed && keys.width % head_size == 0 && values.width == keys.width &&
              out.width % keys.width == 0 && queries.width == out.width,
          "attend_spans: widths disagree");
  require(out_view.buffer != keys_view.buffer && out_view.buffer != values_view.buffer,
          "attend_spans: the output would overwrite the keys or values");
  require(before >= 0 && after >= 0, "attend_spans: the window is negative");
  const int heads = out.width / head_size, group = out.width / keys.width;
  const int offsets = int(bias.size() / heads);
  require(bias.empty() || (bias.size() % heads == 0 && offsets % 2 == 1),
          "attend_spans: the bias does not fit the heads");
  if (offsets) bias.resize(bias.size() + kPanel);  // the lanes past a block's last query read on

  append(kAttention, [=, this](const Batch& batch) {
    // A head's blocks of queries follow one another, so that its keys and values stay in one core's cache.
    std::vector<int> ends;  // of each span's items
    int items = 0;
    for (const Span& span : batch.spans) {
      require(span.first_slot() == 0 && span.parents.empty(), "attend_spans: a span is not a whole sequence");
      require(!offsets || span.chain - 1 <= offsets / 2, "attend_spans: a span is longer than the bias");
      ends.push_back(items += heads * ceil_div(out.count(span), kPanel));
    }
    reserve_attention(span_scratch_floats(head_size), 0);
    const auto attend_item = [&](int item, int thread) {
      const int span = int(std::ranges::upper_bound(ends, item) - ends.begin());
      const int length = batch.spans[span].chain, count = out.count(batch.spans[span]);
      const int index = item - (span ? ends[span - 1] : 0), blocks = ceil_div(count, kPanel);
      const int head = index / blocks, first = index % blocks * kPanel;
      const int row = out.first(batch, span) + first, column = head * head_size;
      const int key_row = batch.first_rows[span], key_column = head / group * head_size;
      kernels_.attend_span({.queries = {queries[row] + column, queries.stride},
                            .keys = {keys[key_row] + key_column, keys.stride},
                            .values = {values[key_row] + key_column, values.stride},
                            .out = {out[row] + column, out.stride},
                            .head_size = head_size,
                            .length = length,
                            .position = length - count + first,
                            .count = std::min(kPanel, count - first),
                            .before = std::min(before, kFar),
                            .after = std::min(after, kFar),
                            .scale = scale,
                            .bias = offsets ? &bias[size_t(head) * offsets + offsets / 2] : nullptr},
                           attention_scratch(thread));
    };
    // Only one long span, such as a picture, makes this op slow.
    const int each = batch.spans.size() == 1 ? kQueryBlocksPerTurn * runtime_->pool.threads() : items;
    in_turns(batch, items, each, [&](int first, int count) {
      runtime_->pool.run(count, [&](int item, int thread) { attend_item(first + item, thread); });
    });
  });
}

void Program::pool(View x_view, View weights_view, bool maximum, View out_view) {
  const Rows out = rows_of(out_view), x = rows_of(x_view), weights = rows_like(weights_view, x);
  require(out.narrowed && !x.narrowed && x.width == out.width && weights.width == 1,
          "pool: the output does not fit");
  append(kOther, [=, this](const Batch& batch) {
    for (const Span& span : batch.spans) require(span.wanted == 1, "pool: each span must want one row");
    runtime_->pool.run(int(batch.spans.size()), [&](int span, int) {
      float* pooled = out[span];
      std::fill_n(pooled, out.width, maximum ? -std::numeric_limits<float>::infinity() : 0.0f);
      const int first = batch.first_rows[span];
      for (int row = first; row < first + x.count(batch.spans[span]); ++row) {
        const float weight = *weights[row], *state = x[row];
        if (weight == 0) continue;
        for (int i = 0; i < out.width; ++i) {
          pooled[i] = maximum ? std::max(state[i], pooled[i]) : pooled[i] + weight * state[i];
        }
      }
    });
  });
}

}  // namespace longstride
