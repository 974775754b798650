// Cuts one layer's attention into items for the threads. No answer depends on how it is cut.
//
// Queries that share a head share its keys, so they go together, in blocks. A block that is more than a small
// part of one thread's work is split by position, into runs of whole chunks.
#pragma once

#include <utility>
#include <vector>

#include "runtime/kv_store.h"

namespace longstride {

struct AttentionPlan {
  // A row of the batch, which sees the positions from `first` to `last`.
  struct Row {
    int span;
    int first;
    int last;
  };
  struct Block {
    int span;
    int head;
    int first;  // of the span's queries for this head, `group` to a row
    int count;
    int first_chunk;
    int end_chunk;
    bool split = false;
    size_t first_partial = 0;

    int chunks() const { return end_chunk - first_chunk; }
    // Which of the plan's partial results belongs to a chunk and a query of a split block.
    size_t partial(int chunk, int query) const {
      return first_partial + size_t(chunk - first_chunk) * count + query;
    }
  };
  struct Item {
    int block;
    int first_chunk;
    int end_chunk;
  };

  // The most that partial results may take. Past that, threads split queries alone.
  static constexpr size_t kMaxPartialBytes = size_t{64} << 20;

  // Fills in the rest from `rows`, for a layer each of whose heads serves `group` queries of a row.
  void make(KvShape layer, int group, int threads);

  std::vector<Row> rows;  // each span's together
  std::vector<Block> blocks;
  std::vector<Item> items;
  std::vector<std::pair<int, int>> merges;  // (block, query), for each query of the split blocks
  size_t partials = 0;

 private:
  void make_blocks(int heads, int group, int most_queries);
  void make_items(int64_t most_work);
};

}  // namespace longstride
