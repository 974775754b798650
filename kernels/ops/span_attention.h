// Attention within one span, on keys and values that lie in a pass's own rows. It needs no cache.
//
// A lane is one query. So keys and values are read where they lie, a number at a time, heads may have any
// size, and the softmax needs no sum across lanes.
#pragma once

#include "ops/math.h"
#include "ops/tile.h"

namespace longstride {
namespace {

// Both products share this one copy of the tiles, which keeps the build short.
__attribute__((noinline)) void multiply_queries(const FloatProduct& product, int rows) {
  multiply_floats<FloatLine>(product, rows);
}

// Turns a chunk's scores, [key][query], into weights. What the earlier chunks have added to `totals` and to
// `sums`, [dimension][query], is rescaled to the new `tops`.
LS_INLINE void weigh_chunk(const SpanAttention& task, int first_key, int keys, float* scores, Floats* tops,
                           Floats* totals, float* sums) {
  const int nearest = task.position - first_key;  // the first query's position less the first key's
  const bool masked = nearest + kPanel - 1 > task.before || keys - 1 - nearest > task.after;
  LS_ROLLED for (int v = 0; v < kPanelVectors; ++v) {
    float* column = scores + v * kLanes;
    Floats top = tops[v];
    for (int key = 0; key < keys; ++key) {
      const int offset = nearest + v * kLanes - key;
      Floats score = load(column + key * kPanel);
      if (task.bias) score += load(task.bias + offset);
      if (masked) {
        const Ints offsets = lane_numbers() + offset;
        score = ((offsets > task.before) | (-offsets > task.after)) ? splat(-kInfinity) : score;
      }
      store(column + key * kPanel, score);
      top = max(score, top);
    }
    const Floats shrink = exp_nonpositive(tops[v] - top);
    Floats total = totals[v] * shrink;
    for (int key = 0; key < keys; ++key) {
      const Floats weight = exp_nonpositive(load(column + key * kPanel) - top);
      store(column + key * kPanel, weight);
      total += weight;
    }
    for (float* sum = sums + v * kLanes; sum < sums + task.head_size * kPanel; sum += kPanel) {
      store(sum, load(sum) * shrink);
    }
    tops[v] = top, totals[v] = total;
  }
}

void attend_span(const SpanAttention& task, float* scratch) {
  constexpr size_t kBytes = sizeof(float);
  const int size = task.head_size;
  float *queries = scratch, *sums = queries + size * kPanel, *scores = sums + size * kPanel;
  std::memset(scratch, 0, 2 * size * kPanel * kBytes);
  for (int query = 0; query < task.count; ++query) {
    for (int d = 0; d < size; ++d) queries[d * kPanel + query] = task.queries[query][d] * task.scale;
  }
  // A finite start, so that a chunk in which a query sees nothing gives it weights of 0 and not NaN.
  Floats tops[kPanelVectors], totals[kPanelVectors] = {};
  for (Floats& top : tops) top = splat(-__FLT_MAX__);

  const int end = min(task.length, task.position + task.count + task.after);
  for (int first = max(0, task.position - task.before); first < end;) {
    const int keys = min(end, round_up(first + 1, kSpanChunk)) - first;
    multiply_queries({task.keys[first], task.keys.stride, queries, size, scores, kPanel, false, queries},
                     keys);
    weigh_chunk(task, first, keys, scores, tops, totals, sums);
    multiply_queries({task.values[first], 1, scores, keys, sums, kPanel, true, scores, task.values.stride},
                     size);
    first += keys;
  }

  LS_ROLLED for (int v = 0; v < kPanelVectors; ++v) {
    const Floats share = 1.0f / totals[v];
    for (float* sum = sums + v * kLanes; sum < scores; sum += kPanel) store(sum, load(sum) * share);
  }
  for (int query = 0; query < task.count; ++query) {
    for (int d = 0; d < size; ++d) task.out[query][d] = sums[d * kPanel + query];
  }
}

}  // namespace
}  // namespace longstride
