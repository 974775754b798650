// Float attention over a cache of halves.
//
// Values are added in slot order, which along any path is position order. A masked slot has weight zero,
// which changes no sum.
#pragma once

#include "ops/attention_chunk.h"
#include "ops/math.h"
#include "ops/tile.h"

namespace longstride {
namespace {

class HalfAttention {
 public:
  static void store_slot(uint8_t* page, int size, int slot, const float* key, const float* value) {
    Half* keys = reinterpret_cast<Half*>(page);
    Half* values = keys + key_halves(size);
    for (int d = 0; d < size; d += kLanes) {
      Half halves[kLanes];
      store_halves(halves, saturate(load_some(key + d, size - d)));
      for (int i = 0; i < min(kLanes, size - d); ++i) keys[(d + i) * kPageSlots + slot] = halves[i];
      store_halves(values + (d / kPanel * kPageSlots + slot) * kPanel + d % kPanel,
                   saturate(load_some(value + d, size - d)));
    }
  }

  HalfAttention(const AttentionTask& task, const AttentionScratch& scratch) : task_(task), scratch_(scratch) {
    for (int q = 0; q < task.count; ++q) {
      std::memcpy(scratch.queries + q * scratch.stride, task.queries[q].vector,
                  task.cache.head_size * sizeof(float));
    }
  }

  // Writes each query's partial result for one chunk.
  void attend(const Chunk& chunk, float* partials) const {
    const int size = task_.cache.head_size, last_page = chunk.end_page - 1;
    const size_t key_bytes = key_halves(size) * sizeof(Half);
    for (int page = chunk.first_page; page <= last_page; ++page) {
      const uint8_t* ahead =
          page < last_page ? chunk.page(page + 1) : chunk.page(chunk.first_page) + key_bytes;
      multiply_floats<HalfLine>({scratch_.queries, scratch_.stride, chunk.page(page), size,
                                 scratch_.scores + page * kPageSlots, scratch_.row_stride, false, ahead},
                                task_.count);
    }
    for (int q = 0; q < task_.count; ++q) softmax(chunk, q, scratch_.partial(partials, q));
    for (int page = chunk.first_page; page <= last_page; ++page) {
      const int slots = min(kPageSlots, chunk.end_slot - page * kPageSlots);
      const uint8_t* values = chunk.page(page) + key_bytes;
      const uint8_t* ahead = page < last_page ? chunk.page(page + 1) + key_bytes : chunk.page_ahead(0);
      for (int d = 0; d < scratch_.padded_size; d += kPanel) {
        const size_t block = d * kPageSlots * sizeof(Half);
        multiply_floats<HalfLine>(
            {scratch_.scores + page * kPageSlots, scratch_.row_stride, values + block, slots, partials + d,
             scratch_.stride, page > chunk.first_page, ahead + block},
            task_.count);
      }
    }
  }

 private:
  // Turns one query's scores into weights, by slot, and zero where masked.
  void softmax(const Chunk& chunk, int q, Partial partial) const {
    float* scores = scratch_.row(q);
    const int begin = chunk.first_page * kPageSlots;
    const int end = chunk.seen[q].empty() ? begin : round_up(chunk.seen[q].stop, kSumLanes);
    Chunk::Move moves[kChunkSlots];
    const int moved = chunk.list_moves(q, moves);
    partial.total() = 0;
    if (end > begin) {
      gather(scores, moves, moved);
      mask(scores, chunk.seen[q], begin, end, -kInfinity);
      const float top = maximum(scores + begin, end - begin);
      partial.top() = top * task_.scale;
      partial.total() = ordered_sum(begin, end, [&](int i) {
        const Floats weights = exp_nonpositive((load(scores + i) - top) * task_.scale);
        store(scores + i, weights);
        return weights;
      });
    }
    for (int i = end; i < chunk.end_slot; ++i) scores[i] = 0;
    for (int i = 0; i < moved; ++i) {
      scores[moves[i].slot] = scores[moves[i].position];
      scores[moves[i].position] = 0;
    }
  }

  const AttentionTask& task_;
  const AttentionScratch& scratch_;
};

}  // namespace
}  // namespace longstride
