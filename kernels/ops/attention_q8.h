// Integer attention over an 8-bit cache.
//
// A key or a value has one scale, so it does not depend on its neighbours. A value's scale is folded into
// its weight, and the weights are rounded to bytes with one step for each 32 positions. Those 32 products
// are an integer sum, so a draft node may collect them from any slots.
#pragma once

#include "ops/attention_chunk.h"
#include "ops/head_quantize.h"
#include "ops/tile.h"

namespace longstride {
namespace {

// Fetches the next chunk's pages side by side, at an even pace, while this one is multiplied. One run at a
// time reaches 60% of the memory's speed, and a burst of prefetches is dropped.
class ChunkPrefetcher {
 public:
  // `calls` is how many times it will be called. `pages` must outlive it.
  ChunkPrefetcher(const uint8_t* const* pages, int bytes, int calls)
      : pages_(pages), calls_(calls), lines_(bytes / kLine) {}

  LS_INLINE void operator()() {
    for (credit_ += lines_; credit_ > 0; credit_ -= calls_, at_ += kLine) {
      LS_UNROLL for (int i = 0; i < kChunkPages; ++i) __builtin_prefetch(pages_[i] + at_);
    }
  }

 private:
  const uint8_t* const* pages_;
  int calls_;
  int lines_;
  int credit_ = 0;
  size_t at_ = 0;
};

// 2^(x * rate) for x <= 0, within 0.3%, which is a tenth of what rounding a key costs. It is exactly 1 at
// zero, and never under 2^-60, which keeps clear of subnormals.
LS_INLINE Floats rough_exp2(Floats x, Floats rate) {
  // Between 512 and 1024 a float has 14 bits of fraction, so a shift turns 639 + n + f into 2^n * (1 + f).
  constexpr float kOne = 512 + 127, kCurve = 0.34f;
  const Floats exponent = Floats(max(Ints(fma(x, rate, splat(kOne))), Ints(splat(kOne - 60))));
  const Floats whole = Floats(Words(exponent) & ~0x3FFFu), fraction = exponent - whole;
  return Floats(Words(fma(fma(fraction, splat(kCurve), splat(1 - kCurve)), fraction, whole)) << 9);
}

class ByteAttention {
 public:
  static void store_slot(uint8_t* page, int size, int slot, const float* key, const float* value,
                         float* scratch) {
    uint8_t* keys = page + kKvScaleBytes;
    uint8_t* values = keys + round_up(size, kGroup) * kPageSlots;
    store(page + slot * sizeof(float), quantize_key(key, size, slot, keys, scratch));
    store(page + (kPageSlots + slot) * sizeof(float), quantize_value(value, size, slot, values, scratch));
  }

  // Undoes the values' rotation, but for the division by its order.
  static void rotate_back(float* sums, int padded_size) {
    hadamard(sums, padded_size);
    for (int d = 0; d < padded_size; d += kLanes) store(sums + d, flip_signs(load(sums + d), d));
  }

  ByteAttention(const AttentionTask& task, const AttentionScratch& scratch)
      : scratch_(scratch),
        count_(task.count),
        blocks_(scratch.padded_size / kGroup),
        key_bytes_(size_t(blocks_) * kKvBlockBytes),
        queries_(reinterpret_cast<QueryGroup*>(scratch.queries)),
        value_scales_(scratch.row(count_)) {
    const float scale = task.scale / float(hadamard_order(scratch.padded_size));
    for (int q = 0; q < count_; ++q) {
      rates_[q] = scale * quantize_query(task.queries[q].vector, task.cache.head_size, queries_ + q, count_,
                                         scratch.latest);
    }
  }

  // Writes each query's partial result for one chunk.
  void attend(const Chunk& chunk, float* partials) {
    const auto values = [&](int page) { return chunk.page(page) + kKvScaleBytes + key_bytes_; };
    if (cold_) fetch(chunk);
    cold_ = false;
    const uint8_t* ahead[kChunkPages];
    for (int i = 0; i < kChunkPages; ++i) ahead[i] = chunk.page_ahead(i);
    const int calls =
        2 * (chunk.end_page - chunk.first_page) * blocks_ * ceil_div(count_, kAttentionTileRows);
    ChunkPrefetcher prefetcher(ahead, chunk.is_last ? 0 : int(kKvScaleBytes + 2 * key_bytes_), calls);
    for (int page = chunk.first_page; page < chunk.end_page; ++page)
      score(chunk.page(page), page, prefetcher);
    weigh_all(chunk, partials);

    // All queries add the pages before the first draft node together.
    const int shared_end = chunk.has_moves
                               ? max(chunk.first_page, (chunk.task.chain - chunk.start) / kPageSlots)
                               : chunk.end_page;
    for (int page = chunk.first_page; page < shared_end; ++page) {
      add_values(values(page), page, partials, prefetcher);
    }
    for (int q = 0; chunk.has_moves && q < count_; ++q) {
      add_path_values(chunk, q, shared_end, partials + q * scratch_.stride);
    }
  }

 private:
  static constexpr float kLog2E = 0x1.715476p0f;
  // Either half of a page's weights sums to this before rounding, which can add 8.
  static constexpr float kWeightSum = 250;

  // Reads a chunk that nothing has prefetched, its pages side by side.
  void fetch(const Chunk& chunk) const {
    const volatile uint8_t* pages[kChunkPages];
    for (int i = 0; i < kChunkPages; ++i)
      pages[i] = chunk.page(min(chunk.first_page + i, chunk.end_page - 1));
    for (size_t at = 0; at < kKvScaleBytes + 2 * key_bytes_; at += kLine) {
      LS_UNROLL for (const volatile uint8_t* page : pages) void(+page[at]);
    }
  }

  // Scores one page for every query, in units of the query's scale.
  __attribute__((noinline)) void score(const uint8_t* page, int index, ChunkPrefetcher& prefetcher) {
    ChunkPrefetcher prefetch = prefetcher;  // a copy stays in registers
    std::memcpy(value_scales_ + index * kPageSlots, page + kKvScaleBytes / 2, kKvScaleBytes / 2);
    const QueryGroup* const queries = queries_;
    float* const scores = scratch_.scores + index * kPageSlots;
    const size_t stride = scratch_.row_stride, count = count_;
    const uint8_t *const keys = page + kKvScaleBytes, *const end = keys + key_bytes_;
    for_tiles<kAttentionTileRows>(count_, [&](auto rows, int first) __attribute__((always_inline)) {
      constexpr int kRows = decltype(rows)::value;
      TileSums<kRows> sums;
      const QueryGroup* group = queries + first;
      prefetch();
      add_key_products<kRows, true>(keys, group, sums);
      for (const uint8_t* block = keys + kKvBlockBytes; block < end; block += kKvBlockBytes) {
        prefetch();
        add_key_products<kRows, false>(block, group += count, sums);
      }
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats scales = load(page + v * sizeof(Floats));
        LS_UNROLL for (int r = 0; r < kRows; ++r) {
          store(scores + (first + r) * stride + v * kLanes, to_floats(sums[r][v]) * scales);
        }
      }
    });
    prefetcher = prefetch;
  }

  // Turns the scores into bytes and steps, by position, and starts the partial results. Each stage ends in a
  // long chain of dependent operations, so several queries go through one before the next begins.
  __attribute__((noinline)) void weigh_all(const Chunk& chunk, float* partials) {
    constexpr int kTogether = 8;  // their scores stay in L1 between stages
    for (int first = 0; first < count_; first += kTogether) {
      const int end = min(count_, first + kTogether);
      float tops[kTogether];
      for (int q = first; q < end; ++q) tops[q - first] = top_score(chunk, q);
      for (int q = first; q < end; ++q) weigh(chunk, q, tops[q - first], scratch_.partial(partials, q));
      for (int q = first; q < end; ++q) find_steps(q);
      for (int q = first; q < end; ++q) round_weights(chunk.seen[q], q);
    }
  }

  // Also moves the query's scores to their positions, and masks the rest of their pages.
  LS_INLINE float top_score(const Chunk& chunk, int q) const {
    const Chunk::Range seen = chunk.seen[q];
    if (seen.empty()) return 0;
    float* scores = scratch_.row(q);
    if (chunk.has_moves) {
      Chunk::Move moves[kChunkSlots];
      gather(scores, moves, chunk.list_moves(q, moves));
    }
    const int begin = seen.first & -kPageSlots, end = (seen.stop + kPageSlots - 1) & -kPageSlots;
    mask(scores, seen, begin, end, -kInfinity);
    PanelFloats tops;
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) tops[v] = load(scores + begin + v * kLanes);
    for (int at = begin + kPageSlots; at < end; at += kPageSlots) {
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) tops[v] =
          max(tops[v], load(scores + at + v * kLanes));
    }
    LS_UNROLL for (int v = 1; v < kPanelVectors; ++v) tops[0] = max(tops[0], tops[v]);
    return largest_lane(tops[0]) + 0.0f;
  }

  // Replaces each score by its weight times its value's scale, and leaves four sums of those for each page.
  LS_INLINE void weigh(const Chunk& chunk, int q, float top, Partial partial) {
    for (int d = 0; d < partial.padded_size; d += kPanel) {
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(partial.sums + d + v * kLanes, Floats{});
      asm volatile("" ::: "memory");  // or this becomes a call
    }
    // A page that the query does not see keeps a step of zero, so its bytes do not matter.
    float* steps = steps_[q];
    LS_UNROLL for (int i = 0; i < kChunkPages * 4; i += kLanes) store(steps + i, Floats{});
    partial.total() = 0;
    const Chunk::Range seen = chunk.seen[q];
    if (seen.empty()) return;

    const int begin = seen.first & -kPageSlots, end = (seen.stop + kPageSlots - 1) & -kPageSlots;
    const float* scales = value_scales_;
    float own_scales[kChunkSlots];
    if (chunk.has_moves || seen.stop - seen.first < end - begin) {
      for (int at = begin; at < end; at += kLanes) store(own_scales + at, load(scales + at));
      Chunk::Move moves[kChunkSlots];
      for (int i = chunk.list_moves(q, moves); i-- > 0;)
        own_scales[moves[i].position] = scales[moves[i].slot];
      mask(own_scales, seen, begin, end, 0);
      scales = own_scales;
    }
    float* scores = scratch_.row(q);
    const Floats rate = splat(rates_[q] * kLog2E);
    for (int at = begin; at < end; at += kPageSlots) {
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        store(scores + at + v * kLanes, rough_exp2(load(scores + at + v * kLanes) - top, rate));
      }
    }
    Floats totals[kSumLanes / kLanes] = {};
    for (int at = begin; at < end; at += kPageSlots) {
      PanelFloats weights;
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats weight = load(scores + at + v * kLanes);
        totals[v % (kSumLanes / kLanes)] += weight;
        weights[v] = weight * load(scales + at + v * kLanes);
        store(scores + at + v * kLanes, weights[v]);
      }
      store(steps + unsigned(at) / (kPageSlots / 4), fold(weights));
    }
    const Quad total = fold(totals);
    partial.top() = top * rates_[q];
    partial.total() = rates_[q] == rates_[q] ? (total[0] + total[1]) + (total[2] + total[3]) : rates_[q];
  }

  // Each page's four sums become its step, four times over.
  LS_INLINE void find_steps(int q) {
    LS_UNROLL for (int i = 0; i < kChunkPages * 4; i += kLanes) {
      const Floats sums = load(steps_[q] + i), halves = sums + swap_lanes<1>(sums);
      const Floats step = max(halves, swap_lanes<2>(halves)) * (1 / kWeightSum);
      store(steps_[q] + i, step);
      store(inverses_[q] + i, 1.0f / step);
    }
  }

  LS_INLINE void round_weights(Chunk::Range seen, int q) {
    const float* weights = scratch_.row(q);
    for (int page = seen.first / kPageSlots; !seen.empty() && page * kPageSlots < seen.stop; ++page) {
      Ints bytes[kPanelVectors];
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        bytes[v] = nearest(load(weights + page * kPageSlots + v * kLanes), splat(inverses_[q][page * 4]));
      }
      store_bytes(weights_[page][q], bytes);
    }
  }

  static LS_INLINE void add_block(float* sums, const Ints (&products)[kPanelVectors], float step) {
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      store(sums + v * kLanes, fma(to_floats(products[v]), splat(step), load(sums + v * kLanes)));
    }
  }

  // Adds one page of values to every query's partial result.
  __attribute__((noinline)) void add_values(const uint8_t* values, int index, float* partials,
                                            ChunkPrefetcher& prefetcher) const {
    ChunkPrefetcher prefetch = prefetcher;
    const size_t stride = scratch_.stride;
    const uint8_t* const end = values + key_bytes_;
    for_tiles<kAttentionTileRows>(count_, [&](auto rows, int first) __attribute__((always_inline)) {
      constexpr int kRows = decltype(rows)::value;
      float* sums = partials + first * stride;
      for (const uint8_t* block = values; block < end; block += kKvBlockBytes, sums += kPanel) {
        prefetch();
        TileSums<kRows> products;
        value_products<kRows>(block, weights_[index][first], products);
        LS_UNROLL for (int r = 0; r < kRows; ++r) {
          add_block(sums + r * stride, products[r], steps_[first + r][index * 4]);
        }
      }
    });
    prefetcher = prefetch;
  }

  // Adds one query's pages of positions from `first_page` on, some of whose values lie in other slots.
  void add_path_values(const Chunk& chunk, int q, int first_page, float* sums) {
    if (chunk.seen[q].empty()) return;
    Chunk::Move moves[kChunkSlots];
    int left = chunk.list_moves(q, moves);
    const size_t values_at = kKvScaleBytes + key_bytes_;
    for (int page = first_page; page * kPageSlots < chunk.seen[q].stop; ++page) {
      uint8_t* weights = weights_[page][q];
      struct {
        const uint8_t* words;  // the step that holds the value, in the first block
        uint32_t shift;        // to bring its byte to the top
        int32_t weight;
      } others[kPageSlots];
      int count = 0;
      for (; left > 0 && moves[left - 1].position / kPageSlots == page; --left) {
        const int slot = moves[left - 1].slot, position = moves[left - 1].position % kPageSlots;
        others[count++] = {
            chunk.page(slot / kPageSlots) + values_at + slot % kPageSlots / kStep * kPanel * kStep,
            uint32_t(24 - slot % kStep * 8), weights[position]};
        weights[position] = 0;
      }
      for (int block = 0; block < blocks_; ++block) {
        TileSums<1> products;
        value_products<1>(chunk.page(page) + values_at + block * kKvBlockBytes, weights, products);
        for (int i = 0; i < count; ++i) {
          LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
            const Words words = load<Words>(others[i].words + block * kKvBlockBytes + v * sizeof(Words));
            products[0][v] += (Ints(words << others[i].shift) >> 24) * others[i].weight;
          }
        }
        add_block(sums + block * kPanel, products[0], steps_[q][page * 4]);
      }
    }
  }

  const AttentionScratch& scratch_;
  const int count_;
  bool cold_ = true;
  const int blocks_;           // of 32 dimensions
  const size_t key_bytes_;     // of a page's keys, and of its values
  QueryGroup* const queries_;  // [block][query]
  float* const value_scales_;  // of the chunk in hand, by slot
  float rates_[kQueryBlock];   // from a query's scores to the softmax's exponents
  alignas(kLine) uint8_t weights_[kChunkPages][kQueryBlock][kPageSlots];
  alignas(kLine) float steps_[kQueryBlock][kChunkPages * 4];
  alignas(kLine) float inverses_[kQueryBlock][kChunkPages * 4];
};

}  // namespace
}  // namespace longstride
