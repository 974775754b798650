// Attention of a block of queries over one head's pages, each key and value read once for all of them.
//
// A draft node must sum exactly as it would in plain decoding. A score does not depend on its slot.
// Softmax runs with the scores moved to their positions. Values are added in slot order, which along
// any path is position order, and a masked slot has weight zero, which changes no sum.
#pragma once

#include "kernels.h"
#include "ops/math.h"
#include "ops/tile.h"

namespace longstride {
namespace {

LS_INLINE Half* page_of(const HeadCache& cache, int index) {
  return cache.base + size_t(cache.pages[index]) * cache.page_halves;
}

void store_key_value(const HeadCache& cache, int slot, const float* key, const float* value) {
  const int size = cache.head_size;
  Half* keys = page_of(cache, slot / kPageSlots);
  Half* values = keys + key_halves(size);
  slot %= kPageSlots;
  for (int d = 0; d < size; d += kLanes) {
    Half halves[kLanes];
    store_halves(halves, saturate(load_some(key + d, size - d)));
    for (int i = 0; i < min(kLanes, size - d); ++i) keys[(d + i) * kPageSlots + slot] = halves[i];
    store_halves(values + (d / kPanel * kPageSlots + slot) * kPanel + d % kPanel,
                 saturate(load_some(value + d, size - d)));
  }
}

// Moves the scores of `node` and its ancestors from their slots to their depths. Returns the node's depth.
int gather_path(float* scores, const int32_t* parents, int node) {
  const int depth = parents[node] < 0 ? 0 : gather_path(scores, parents, parents[node]) + 1;
  scores[depth] = scores[node];
  return depth;
}

LS_INLINE int first_seen(const AttentionTask& task, const Query& query) {
  return max(min(task.first, query.position), query.position - task.window + 1);
}

// Turns one query's scores for slots [begin, end) into weights, zero where masked. Returns their sum.
LS_INLINE float softmax(const AttentionTask& task, const Query& query, int begin, int end, float* scores) {
  const int node = query.slot - task.chain;
  if (node >= 0) gather_path(scores + task.chain, task.parents, node);

  const int first = first_seen(task, query), stop = query.position + 1;
  const int padded_stop = round_up(stop, kSumLanes);
  for (int i = begin; i < first; ++i) scores[i] = -kInfinity;
  for (int i = stop; i < padded_stop; ++i) scores[i] = -kInfinity;
  const float top = maximum(scores + begin, padded_stop - begin);
  const float total = ordered_sum(begin, padded_stop, [&](int i) {
    const Floats weights = exp_nonpositive((load(scores + i) - top) * task.scale);
    store(scores + i, weights);
    return weights;
  });
  for (int i = padded_stop; i < end; ++i) scores[i] = 0;

  for (int at = node, position = query.position; at >= 0; at = task.parents[at], --position) {
    const float weight = scores[position];
    scores[position] = 0;
    scores[task.chain + at] = weight;
  }
  return total;
}

void attend(const AttentionTask& task, float* scratch) {
  const HeadCache& cache = task.cache;
  const int size = cache.head_size, padded_size = round_up(size, kPanel), count = task.count;
  const int end = task.queries[count - 1].slot + 1;
  int earliest = task.chain;  // draft nodes in the window may lie in any slot after the chain
  for (int q = 0; q < count; ++q) earliest = min(earliest, first_seen(task, task.queries[q]));
  const int first_page = earliest / kPageSlots, last_page = (end - 1) / kPageSlots;

  float* vectors = scratch;  // [query][padded_size]: first the queries, then the weighted values
  float* scores = scratch + kQueryBlock * padded_size;
  const size_t stride = score_stride(end);
  for (int q = 0; q < count; ++q) {
    std::memcpy(vectors + q * padded_size, task.queries[q].vector, size * sizeof(float));
  }

  for (int page = first_page; page <= last_page; ++page) {
    const Half* next =
        page < last_page ? page_of(cache, page + 1) : page_of(cache, first_page) + key_halves(size);
    multiply_floats<HalfLine>({vectors, size_t(padded_size), page_of(cache, page), size,
                               scores + page * kPageSlots, stride, false, next},
                              count);
  }

  float totals[kQueryBlock];
  for (int q = 0; q < count; ++q) {
    totals[q] = softmax(task, task.queries[q], first_page * kPageSlots, end, scores + q * stride);
  }

  for (int page = first_page; page <= last_page; ++page) {
    const int slots = min(kPageSlots, end - page * kPageSlots);
    for (int d = 0; d < padded_size; d += kPanel) {
      const size_t values = key_halves(size) + d * kPageSlots;
      multiply_floats<HalfLine>(
          {scores + page * kPageSlots, stride, page_of(cache, page) + values, slots, vectors + d,
           size_t(padded_size), page > first_page, page_of(cache, min(page + 1, last_page)) + values},
          count);
    }
  }

  for (int q = 0; q < count; ++q) {
    for (int d = 0; d < size; d += kLanes) {
      // Masked slots can flip the sign of a zero; adding +0 settles it.
      store_some(task.queries[q].output + d, size - d,
                 load(vectors + q * padded_size + d) / totals[q] + 0.0f);
    }
  }
}

}  // namespace
}  // namespace longstride
