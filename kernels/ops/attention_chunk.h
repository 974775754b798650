// What a block of queries sees of one chunk of positions, for the attention of either cache format.
//
// A draft node must sum exactly as it would in plain decoding, where each of its ancestors would lie in the
// slot of its position. A score does not depend on its slot, so scores are computed by slot and then moved
// to their positions.
#pragma once

#include "kernels.h"
#include "simd/vector.h"

namespace longstride {
namespace {

LS_INLINE uint8_t* page_of(const HeadCache& cache, int index) {
  return cache.base + size_t(cache.pages[index]) * cache.page_bytes;
}

// A view of `partial_floats`. A total of zero stands for no positions.
struct Partial {
  float* sums;
  int padded_size;

  float& top() const { return sums[padded_size]; }  // times the scale: the weights are exp(score - top)
  float& total() const { return sums[padded_size + 1]; }
};

struct AttentionScratch {
  AttentionScratch(const AttentionTask& task, float* memory)
      : padded_size(round_up(task.cache.head_size, kPanel)),
        stride(partial_floats(task.cache.head_size)),
        row_stride(score_stride(max(0, task.queries[task.count - 1].slot + 1 - task.chain))),
        queries(memory),
        latest(queries + (task.count + 1) * stride),
        merged(latest + task.count * stride),
        scores(merged + task.count * stride) {}

  Partial partial(float* block, int query) const { return {block + query * stride, padded_size}; }
  float* row(int query) const { return scores + query * row_stride; }

  int padded_size;
  size_t stride;
  size_t row_stride;
  float* queries;  // as the format prepares them
  float* latest;   // the partial results of the chunk in hand
  float* merged;   // those of all chunks so far
  float* scores;   // a row for each query, and a spare one
};

// Positions and slots here count from the chunk's start.
struct Chunk {
  struct Range {
    int first;
    int stop;
    bool empty() const { return first >= stop; }
  };
  // An ancestor of a draft node, or the node itself, whose slot is past its position.
  struct Move {
    int position;
    int slot;
  };

  Chunk(const AttentionTask& task, int index)
      : task(task), start(index * kChunkSlots), is_last(index + 1 == task.end_chunk) {
    for (int q = 0; q < task.count; ++q) {
      const Query& query = task.queries[q];
      seen[q] = {max(0, first_seen(query.position - query.ahead, task.window, task.first) - start),
                 min(kChunkSlots, query.position + 1 - start)};
      if (seen[q].empty()) continue;
      const bool moved = query.slot != query.position && start + seen[q].stop > task.chain;
      has_moves |= moved;
      first_page = min(first_page, seen[q].first / kPageSlots);
      end_slot = max(end_slot, moved ? query.slot + 1 - start : seen[q].stop);
    }
    end_page = ceil_div(end_slot, kPageSlots);
  }

  const uint8_t* page(int index) const { return page_of(task.cache, start / kPageSlots + index); }
  // A page of the next chunk, to prefetch, or else the task's last.
  const uint8_t* page_ahead(int index) const {
    const int last = is_last ? end_page - 1 : (task.queries[task.count - 1].slot - start) / kPageSlots;
    return page(min(kChunkPages + index, last));
  }

  // Lists those of a query's moves that it sees in this chunk, the deepest first. Returns their count.
  int list_moves(int q, Move (&moves)[kChunkSlots]) const {
    if (!has_moves) return 0;
    int count = 0, node = task.queries[q].slot - task.chain;
    // Once a node is in place, so are its ancestors.
    for (int position = task.queries[q].position - start;
         node >= 0 && position >= seen[q].first && task.chain + node - start != position;
         node = task.parents[node], --position) {
      if (position < seen[q].stop) moves[count++] = {position, task.chain + node - start};
    }
    return count;
  }

  const AttentionTask& task;
  int start;
  bool is_last;  // of the task
  Range seen[kQueryBlock];
  bool has_moves = false;
  int first_page = kChunkPages;
  int end_slot = 0;  // past the last slot that any query reads
  int end_page;
};

// Moves numbers from their slots to their positions.
LS_INLINE void gather(float* row, const Chunk::Move* moves, int count) {
  for (int i = count - 1; i >= 0; --i) row[moves[i].position] = row[moves[i].slot];
}

// Fills the numbers in [begin, end) that are outside `seen`.
LS_INLINE void mask(float* row, Chunk::Range seen, int begin, int end, float fill) {
  for (int i = begin; i < seen.first; ++i) row[i] = fill;
  for (int i = seen.stop; i < end; ++i) row[i] = fill;
}

}  // namespace
}  // namespace longstride
