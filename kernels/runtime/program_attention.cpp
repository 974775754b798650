// Writing to the cache and attending over it: threads split sequences, heads and queries.
#include <algorithm>
#include <numeric>

#include "runtime/program.h"
#include "runtime/require.h"

namespace longstride {

Program::Layer Program::layer_of(int number) const {
  if (window_store_ && number >= store_->layers())
    return {window_store_.get(), number - store_->layers(), &Span::window_pages};
  return {store_.get(), number, &Span::pages};
}

void Program::store_kv(View keys_view, View values_view, int number) {
  const Rows keys = rows_of(keys_view), values = rows_like(values_view, keys);
  const Layer layer = layer_of(number);
  const KvShape shape = layer.store->shape(layer.index);
  require(
      !keys.narrowed && keys.width == int64_t{shape.heads} * shape.head_size && values.width == keys.width,
      "store_kv: the keys or values do not fit the layer");
  append(kAttention, [=, this](const Batch& batch) {
    runtime_->pool.run(int(batch.spans.size()) * shape.heads, [&](int item, int) {
      const int span = item / shape.heads, head = item % shape.heads, column = head * shape.head_size;
      const HeadCache cache = layer.head(head, batch.spans[span]);
      const int first = batch.first_rows[span], end = first + int(batch.spans[span].tokens.size());
      for (int row = first; row < end; ++row) {
        kernels_.store_key_value(cache, batch.rows[row].slot, keys[row] + column, values[row] + column);
      }
    });
  });
}

void Program::store_vector(View x_view, int layer) {
  const Rows x = rows_of(x_view);
  require(store_->shape(layer).heads == 0 && store_->shape(layer).head_size == x.width,
          "store_vector: the rows do not fit the layer");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(x.count(batch), x.width, [&](int index) {
      const Row& row = x.source(batch, index);
      kernels_.to_halves(x[index], x.width,
                         store_->vector(layer, batch.spans[row.span].pages.data(), row.slot));
    });
  });
}

void Program::previous_vector(int layer, View out_view) {
  const Rows out = rows_of(out_view);
  require(store_->shape(layer).heads == 0 && store_->shape(layer).head_size == out.width,
          "previous_vector: the output does not fit the layer");
  append(kOther, [=, this](const Batch& batch) {
    for_rows(out.count(batch), out.width, [&](int index) {
      const Row& row = out.source(batch, index);
      if (row.parent_slot < 0) return void(std::fill_n(out[index], out.width, 0.0f));
      kernels_.from_halves(store_->vector(layer, batch.spans[row.span].pages.data(), row.parent_slot),
                           out.width, out[index]);
    });
  });
}

void Program::plan_attention(const Batch& batch, const Rows& rows, int heads, int group) {
  // Queries that share a head share its keys. With few heads, they are split so that threads get equal work.
  constexpr int kFewestQueries = 3;  // a register tile: any fewer, and reading the keys again costs more
  const int spans = int(batch.spans.size()), threads = runtime_->pool.threads();
  const int even_blocks = spans * heads < 4 * threads ? threads / std::gcd(threads, spans * heads) : 1;
  query_blocks_.clear();
  for (int span = 0; span < spans; ++span) {
    const int queries = rows.count(batch.spans[span]) * group;
    const int each = std::clamp(ceil_div(queries, even_blocks), kFewestQueries, kQueryBlock);
    for (int head = 0; head < heads; ++head) {
      for (int first = 0; first < queries; first += each) {
        query_blocks_.push_back({span, head, first, std::min(each, queries - first)});
      }
    }
  }
}

void Program::attend(View queries_view, int number, Reach reach, float scale, View out_view) {
  const Rows out = rows_of(out_view), queries = rows_like(queries_view, out);
  const Layer layer = layer_of(number);
  const KvShape shape = layer.store->shape(layer.index);
  require(shape.heads > 0 && queries.width == out.width &&
              out.width % (int64_t{shape.heads} * shape.head_size) == 0,
          "attend: the queries do not fit the layer");
  require(reach.window >= 1 && reach.first >= 0 && scale > 0,
          "attend: the window and the scale must be positive");
  const int group = out.width / shape.heads / shape.head_size;
  append(kAttention, [=, this](const Batch& batch) {
    if (const size_t needed = attention_scratch_floats(batch.longest, shape.head_size);
        needed > scratch_floats_) {
      attention_scratch_ = reserve_memory(2 * needed * runtime_->pool.threads() * sizeof(float));
      scratch_floats_ = 2 * needed;
    }
    plan_attention(batch, out, shape.heads, group);
    runtime_->pool.run(int(query_blocks_.size()), [&](int item, int thread) {
      const QueryBlock block = query_blocks_[item];
      const Span& span = batch.spans[block.span];
      Query list[kQueryBlock];
      for (int i = 0; i < block.count; ++i) {
        const int row = out.first(batch, block.span) + (block.first + i) / group;
        const int column = (block.head * group + (block.first + i) % group) * shape.head_size;
        const Row& source = out.source(batch, row);
        list[i] = {queries[row] + column, out[row] + column, reach.anchored ? span.anchor() : source.slot,
                   reach.anchored ? span.anchor() : source.position};
      }
      kernels_.attend({layer.head(block.head, span), list, block.count, span.chain, span.parents.data(),
                       reach.window, scale, reach.first},
                      reinterpret_cast<float*>(attention_scratch_.get()) + thread * scratch_floats_);
    });
  });
}

}  // namespace longstride
