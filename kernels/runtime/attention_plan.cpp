#include "runtime/attention_plan.h"

#include <algorithm>
#include <limits>

namespace longstride {
namespace {

constexpr int kItemsPerThread = 4;  // so that a thread which ends early finds something to take
constexpr int kFewestQueries = 4;   // any fewer, and reading the keys again costs more than it saves

// The cost of one chunk, in queries. Reading it takes about as long as four queries' arithmetic.
int64_t chunk_work(const AttentionPlan::Block& block) { return std::max(block.count, kFewestQueries); }

}  // namespace

void AttentionPlan::make(KvShape layer, int group, int threads) {
  constexpr int64_t kWhole = std::numeric_limits<int32_t>::max();
  make_blocks(layer.heads, group, kQueryBlock);
  if (threads == 1) return make_items(kWhole);

  int64_t work = 0;
  for (const Block& block : blocks) work += chunk_work(block) * block.chunks();
  // Blocks within a factor of two of the aim stay whole, since a split costs a second job.
  make_items(ceil_div<int64_t>(work, kItemsPerThread * threads));
  const bool fits = partials * partial_floats(layer.head_size) * sizeof(float) <= kMaxPartialBytes;
  if (fits && int(items.size()) >= threads) return;

  // Either the context is too short to give each thread a chunk, or there are very many queries and chunks.
  const int queries = int(rows.size()) * group * layer.heads;
  const int blocks_wanted =
      fits ? ceil_div(threads * int(blocks.size()), std::max(1, int(items.size()))) : threads;
  make_blocks(layer.heads, group,
              std::clamp(queries / std::max(1, blocks_wanted), kFewestQueries, kQueryBlock));
  make_items(fits ? 1 : kWhole);
}

void AttentionPlan::make_blocks(int heads, int group, int most_queries) {
  blocks.clear();
  for (auto begin = rows.begin(), end = begin; begin != rows.end(); begin = end) {
    end = std::find_if(begin, rows.end(), [&](const Row& row) { return row.span != begin->span; });
    const int queries = int(end - begin) * group;
    // Equal blocks of whole register tiles, which hold an even number of queries on most processors.
    const int each = std::min(most_queries, round_up(ceil_div(queries, ceil_div(queries, most_queries)), 2));
    for (int head = 0; head < heads; ++head) {
      for (int first = 0; first < queries; first += each) {
        const int count = std::min(each, queries - first);
        int earliest = std::numeric_limits<int>::max(), latest = 0;
        for (auto row = begin + first / group; row <= begin + (first + count - 1) / group; ++row) {
          earliest = std::min(earliest, row->first);
          latest = std::max(latest, row->last);
        }
        blocks.push_back({begin->span, head, first, count, earliest / kChunkSlots, latest / kChunkSlots + 1});
      }
    }
  }
}

void AttentionPlan::make_items(int64_t most_work) {
  items.clear();
  merges.clear();
  partials = 0;
  for (int index = 0; index < int(blocks.size()); ++index) {
    Block& block = blocks[index];
    const int64_t chunks = block.chunks();
    const int64_t pieces = std::clamp<int64_t>(chunk_work(block) * chunks / most_work, 1, chunks);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      items.push_back({index, block.first_chunk + int(chunks * piece / pieces),
                       block.first_chunk + int(chunks * (piece + 1) / pieces)});
    }
    block.split = pieces > 1;
    if (!block.split) continue;
    block.first_partial = partials;
    partials += chunks * block.count;
    for (int query = 0; query < block.count; ++query) merges.emplace_back(index, query);
  }
}

}  // namespace longstride
