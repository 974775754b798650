// One token's work in a recurrent layer. A lane is a channel or a column of the state, so sums have one
// order.
#pragma once

#include "kernels.h"
#include "ops/math.h"

namespace longstride {
namespace {

void convolve(const float* const* inputs, const float* weights, size_t stride, int taps, bool then_silu,
              int n, float* out) {
  for (int i = 0; i < n; i += kLanes) {
    Floats sum{};
    for (int tap = 0; tap < taps; ++tap) {
      sum = fma(load_some(inputs[tap] + i, n - i), load_some(weights + tap * stride + i, n - i), sum);
    }
    store_some(out + i, n - i, then_silu ? times_sigmoid(sum, sum) : sum);
  }
}

void delta_step(const DeltaStep& step, float* out) {
  const float *from = step.from, *key = step.key, *query = step.query;
  float* to = step.to;
  const int size = step.key_size;
  const Floats decay = splat(step.decay);

  Floats changes[kPanelVectors] = {};
  for (int k = 0; k < size; ++k) {
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      changes[v] = fma(splat(key[k]), load(from + k * kPanel + v * kLanes), changes[v]);
    }
  }
  LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    const int at = min(v * kLanes, step.columns);
    changes[v] = (load_some(step.value + at, step.columns - at) - changes[v] * decay) * step.beta;
  }

  Floats sums[kPanelVectors] = {};
  for (int k = 0; k < size; ++k) {
    const Floats along = splat(key[k]), asked = splat(query[k]);
    // The next block of columns follows in memory, and a decoding step finds it in none of the caches.
    LS_UNROLL for (int line = 0; line < 2; ++line)
        __builtin_prefetch(from + (size + k) * kPanel + line * 16, 1, 2);
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const Floats state = fma(along, changes[v], load(from + k * kPanel + v * kLanes) * decay);
      store(to + k * kPanel + v * kLanes, state);
      sums[v] = fma(asked, state, sums[v]);
    }
  }
  LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    if (v * kLanes < step.columns) store_some(out + v * kLanes, step.columns - v * kLanes, sums[v]);
  }
}

}  // namespace
}  // namespace longstride
