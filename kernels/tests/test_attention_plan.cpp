// How attention is cut up for the threads, by counts of items and of their work.
#include "runtime/attention_plan.h"
#include "tests/harness.h"
#include "tests/inputs.h"

namespace longstride::testing {
namespace {

struct SpanRows {
  int count;
  int context;  // the last row's
  int window = 1 << 30;
};

AttentionPlan planned(const std::vector<SpanRows>& spans, KvShape layer, int group, int threads) {
  AttentionPlan plan;
  for (int span = 0; span < int(spans.size()); ++span) {
    for (int position = spans[span].context - spans[span].count; position < spans[span].context; ++position) {
      plan.rows.push_back({span, first_seen(position, spans[span].window, 0), position});
    }
  }
  plan.make(layer, group, threads);
  return plan;
}

// The part of all queries times chunks that the largest item has.
double largest_share(const AttentionPlan& plan) {
  double total = 0, largest = 0;
  for (const AttentionPlan::Item& item : plan.items) {
    const double work = double(plan.blocks[item.block].count) * (item.end_chunk - item.first_chunk);
    total += work;
    largest = std::max(largest, work);
  }
  return largest / total;
}

TEST(one_row_deep_in_a_context_gives_every_thread_work) {
  // Gemma 4 E2B, Qwen3.5-0.8B and Qwen3-1.7B.
  for (auto [layer, group] : {std::pair<KvShape, int>{{1, 512}, 8}, {{2, 256}, 4}, {{8, 128}, 2}}) {
    for (int threads : {2, 3, 8, 16, 32, 64}) {
      describe("%d heads, %d threads", layer.heads, threads);
      const AttentionPlan plan = planned({{1, 8192}}, layer, group, threads);
      CHECK(int(plan.items.size()) >= threads && largest_share(plan) <= 1.0 / threads);
      CHECK(int(plan.items.size()) <= std::max(layer.heads, 4 * threads));
      // Each key is read once, unless there are fewer chunks than threads.
      CHECK(int(plan.blocks.size()) == layer.heads || layer.heads * 8192 / kChunkSlots < threads);
    }
  }
}

TEST(a_long_sequence_among_short_ones_is_the_one_split) {
  const AttentionPlan plan = planned({{1, 40}, {1, 16384}, {1, 300}}, {2, 64}, 4, 4);
  CHECK(largest_share(plan) <= 1.0 / 8);
  for (const AttentionPlan::Block& block : plan.blocks) CHECK(block.split == (block.span == 1));
}

TEST(nothing_is_split_for_one_thread_or_when_blocks_are_plenty) {
  CHECK(planned({{1, 8192}}, {1, 256}, 8, 1).items.size() == 1);
  CHECK(planned({{1, 8192}}, {8, 128}, 2, 2).merges.empty());
  CHECK(planned({{128, 8192}}, {8, 128}, 2, 8).merges.empty());
  CHECK(planned({}, {8, 128}, 2, 8).items.empty());
}

TEST(a_short_context_is_shared_out_by_queries) {
  CHECK(planned({{16, 100}}, {1, 256}, 8, 16).items.size() >= 16);
}

TEST(a_window_reads_only_its_own_chunks) {
  const AttentionPlan plan = planned({{1, 100'000, 512}}, {1, 256}, 8, 2);
  CHECK(plan.blocks.size() == 1 && plan.blocks[0].chunks() == 512 / kChunkSlots + 1);
}

TEST(partial_results_stay_bounded_in_a_huge_context) {
  const AttentionPlan plan = planned({{128, 1 << 20}}, {1, 512}, 8, 64);
  CHECK(plan.partials * partial_floats(512) * sizeof(float) <= AttentionPlan::kMaxPartialBytes);
  CHECK(plan.items.size() >= 64);
}

TEST(items_cover_each_query_and_chunk_once) {
  Random random(42);
  for (int trial = 0; trial < 300; ++trial) {
    describe("trial %d", trial);
    std::vector<SpanRows> spans(1 + random.below(3));
    for (SpanRows& rows : spans) {
      rows.count = 1 + random.below(trial % 2 ? 3 : 70);
      rows.context = rows.count + random.below(3000);
      rows.window = 1 + random.below(4000);
    }
    const int heads = 1 + random.below(3), group = 1 + random.below(7), threads = 1 + random.below(64);
    const AttentionPlan plan = planned(spans, {heads, 64}, group, threads);

    std::vector<int> next_query(spans.size() * heads), next_chunk;
    size_t partials = 0, merges = 0;
    for (const AttentionPlan::Block& block : plan.blocks) {
      const SpanRows& rows = spans[block.span];
      const int start = rows.context - rows.count;
      CHECK(block.count >= 1 && block.count <= kQueryBlock);
      CHECK(std::exchange(next_query[block.span * heads + block.head], block.first + block.count) ==
            block.first);
      CHECK(block.first_chunk == first_seen(start + block.first / group, rows.window, 0) / kChunkSlots);
      CHECK(block.end_chunk == (start + (block.first + block.count - 1) / group) / kChunkSlots + 1);
      CHECK(!block.split || block.first_partial == partials);
      partials += block.split * block.chunks() * block.count;
      merges += block.split * block.count;
      next_chunk.push_back(block.first_chunk);
    }
    for (size_t i = 0; i < next_query.size(); ++i) CHECK(next_query[i] == spans[i / heads].count * group);
    CHECK(partials == plan.partials && merges == plan.merges.size());
    for (const AttentionPlan::Item& item : plan.items) {
      CHECK(std::exchange(next_chunk[item.block], item.end_chunk) == item.first_chunk);
      CHECK(item.end_chunk > item.first_chunk);
    }
    for (size_t i = 0; i < plan.blocks.size(); ++i) CHECK(next_chunk[i] == plan.blocks[i].end_chunk);
  }
}

}  // namespace
}  // namespace longstride::testing
