// Writing to the cache and attending over it: threads split sequences, heads, queries and positions.
#include <algorithm>

#include "runtime/program.h"
#include "runtime/require.h"

namespace longstride {

Program::Layer Program::layer_of(int number) const {
  if (window_store_ && number >= store_->layers())
    return {window_store_.get(), number - store_->layers(), &Span::window_pages};
  return {store_.get(), number, &Span::pages};
}

void Program::reserve_attention(size_t scratch_floats, size_t partial_floats) {
  // Twice as much, so that a growing context seldom comes here.
  if (scratch_floats > scratch_floats_) {
    attention_scratch_ = reserve_memory(2 * scratch_floats * runtime_->pool.threads() * sizeof(float));
    scratch_floats_ = 2 * scratch_floats;
  }
  if (partial_floats > partial_floats_) {
    partials_ = reserve_memory(2 * partial_floats * sizeof(float));
    partial_floats_ = 2 * partial_floats;
  }
}

float* Program::attention_scratch(int thread) const {
  return reinterpret_cast<float*>(attention_scratch_.get()) + thread * scratch_floats_;
}

void Program::store_kv(View keys_view, View values_view, int number) {
  const Rows keys = rows_of(keys_view), values = rows_like(values_view, keys);
  const Layer layer = layer_of(number);
  const KvShape shape = layer.store->shape(layer.index);
  require(
      !keys.narrowed && keys.width == int64_t{shape.heads} * shape.head_size && values.width == keys.width,
      "store_kv: the keys or values do not fit the layer");
  append(kAttention, [=, this](const Batch& batch) {
    reserve_attention(partial_floats(shape.head_size), 0);
    runtime_->pool.run(int(batch.spans.size()) * shape.heads, [&](int item, int thread) {
      const int span = item / shape.heads, head = item % shape.heads, column = head * shape.head_size;
      const HeadCache cache = layer.head(head, batch.spans[span]);
      const int first = batch.first_rows[span], end = first + int(batch.spans[span].tokens.size());
      for (int row = first; row < end; ++row) {
        kernels_.store_key_value(cache, batch.rows[row].slot, keys[row] + column, values[row] + column,
                                 attention_scratch(thread));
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

void Program::attend(View queries_view, int number, Reach reach, float scale, View out_view,
                     std::vector<float> sinks) {
  const Rows out = rows_of(out_view), queries = rows_like(queries_view, out);
  const Layer layer = layer_of(number);
  const KvShape shape = layer.store->shape(layer.index);
  require(shape.heads > 0 && queries.width == out.width &&
              out.width % (int64_t{shape.heads} * shape.head_size) == 0,
          "attend: the queries do not fit the layer");
  require(reach.window >= 1 && reach.first >= 0 && scale > 0,
          "attend: the window and the scale must be positive");
  require(sinks.empty() || int(sinks.size()) == out.width / shape.head_size, "attend: the sinks do not fit");
  const int group = out.width / shape.heads / shape.head_size;
  append(kAttention, [=, this](const Batch& batch) {
    // Queries count through a span's rows, and within a row through the heads of one group.
    const auto query_of = [&](int span, int head, int index) {
      const int row = out.first(batch, span) + index / group, anchor = batch.spans[span].anchor();
      const int column = (head * group + index % group) * shape.head_size;
      const Row& source = out.source(batch, row);
      const int ahead = reach.whole_grids && source.grid_end ? source.grid_end - 1 - source.position : 0;
      return Query{queries[row] + column,
                   out[row] + column,
                   reach.anchored ? anchor : source.slot + ahead,
                   reach.anchored ? anchor : source.position + ahead,
                   sinks.empty() ? nullptr : &sinks[column / shape.head_size],
                   ahead};
    };
    AttentionPlan& plan = attention_plan_;
    plan.rows.clear();
    size_t nodes = 0;
    for (int span = 0; span < int(batch.spans.size()); ++span) {
      nodes = std::max(nodes, batch.spans[span].parents.size());
      for (int row = 0; row < out.count(batch.spans[span]); ++row) {
        const Query query = query_of(span, 0, row * group);
        require(!query.ahead || query.position < batch.spans[span].chain,
                "attend: a chain ends inside a grid");
        plan.rows.push_back(
            {span, first_seen(query.position - query.ahead, reach.window, reach.first), query.position});
      }
    }
    plan.make(shape, group, runtime_->pool.threads());
    const size_t floats = partial_floats(shape.head_size);
    reserve_attention(attention_scratch_floats(int(nodes), shape.head_size), plan.partials * floats);
    const auto partial = [&](const AttentionPlan::Block& block, int chunk, int query) {
      return reinterpret_cast<float*>(partials_.get()) + block.partial(chunk, query) * floats;
    };

    const auto attend_item = [&](int index, int thread) {
      const AttentionPlan::Item& item = plan.items[index];
      const AttentionPlan::Block& block = plan.blocks[item.block];
      const Span& span = batch.spans[block.span];
      Query list[kQueryBlock];
      for (int i = 0; i < block.count; ++i) list[i] = query_of(block.span, block.head, block.first + i);
      kernels_.attend({layer.head(block.head, span), list, block.count, span.chain, span.parents.data(),
                       reach.window, scale, reach.first, item.first_chunk, item.end_chunk,
                       block.split ? partial(block, item.first_chunk, 0) : nullptr},
                      attention_scratch(thread));
    };
    in_turns(batch, int(plan.items.size()), kQueryBlocksPerTurn * runtime_->pool.threads(),
             [&](int first, int count) {
               runtime_->pool.run(count, [&](int index, int thread) { attend_item(first + index, thread); });
             });
    runtime_->pool.run(int(plan.merges.size()), [&](int index, int) {
      const auto [number, query] = plan.merges[index];
      const AttentionPlan::Block& block = plan.blocks[number];
      kernels_.merge_chunks(layer.head(block.head, batch.spans[block.span]),
                            partial(block, block.first_chunk, query), block.count * floats, block.chunks(),
                            query_of(block.span, block.head, block.first + query));
    });
  });
}

}  // namespace longstride
