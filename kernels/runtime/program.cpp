// The executor and its buffers.
#include "runtime/program.h"

#include <chrono>

#include "runtime/require.h"

namespace longstride {

Program::Program(std::shared_ptr<Runtime> runtime, std::shared_ptr<KvStore> store, int max_rows,
                 int max_wanted, int states, std::shared_ptr<KvStore> window_store)
    : runtime_(std::move(runtime)),
      kernels_(runtime_->kernels),
      store_(std::move(store)),
      window_store_(std::move(window_store)),
      max_rows_(max_rows),
      max_wanted_(max_wanted),
      states_(states) {
  require(states >= 0 && states <= 1 << 14, "the state count is out of range");
  require(max_wanted >= 1 && max_wanted <= max_rows && max_rows <= 1 << 15,
          "the row limits are out of range");
}

bool Program::run(std::vector<Span> spans) {
  using Clock = std::chrono::steady_clock;
  const Batch batch(std::move(spans), *store_, vocabulary_);
  require(int(batch.rows.size()) <= max_rows_ && int(batch.wanted_rows.size()) <= max_wanted_,
          "the batch has more rows than the program allows");
  for (const Span& span : batch.spans) {
    if (window_store_)
      window_store_->check_table(span.window_pages, span.chain + int64_t(span.parents.size()));
  }
  const std::lock_guard lock(runtime_->busy);
  const StandardFloats floats;
  if (!recurrences_.empty()) plan_recurrence(batch);
  seconds_.fill(0);
  auto start = Clock::now();
  for (const Op& op : ops_) {
    if (abandoned_) return false;
    op.run(batch);
    const auto end = Clock::now();
    seconds_[op.phase] += std::chrono::duration<double>(end - start).count();
    start = runtime_->busy.give_way(end);  // or a long prefill would hold up other models' streams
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

}  // namespace longstride
