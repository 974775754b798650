// The passes over a whole vocabulary that the sampler is built from.
#pragma once

#include "kernels.h"
#include "ops/math.h"

namespace longstride {
namespace {

// A float sum would drop the long tail's small weights: sum short runs, and add those in double.
template <class Term>
LS_INLINE double long_sum(int n, Term term) {
  constexpr int kRun = 1024;
  double total = 0;
  for (int begin = 0; begin < n; begin += kRun) total += ordered_sum(begin, min(n, begin + kRun), term);
  return total;
}

// The first i in [from, n) where test(i), a mask for elements i onwards, is set; or n.
template <class Test>
LS_INLINE int find_first(int from, int n, Test test) {
  for (int i = from; i < n; i += kLanes) {
    const Ints found = test(i);
    if (__builtin_expect(!any(found), 1)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (found[lane]) return min(n, i + lane);
    }
  }
  return n;
}

int find_at_least(const float* x, int from, int n, float threshold) {
  return find_first(from, n, [&](int i) { return load_some(x + i, n - i) >= threshold; });
}

double weigh(const float* logits, int n, float top, float temperature, float* weights) {
  const float inverse = 1.0f / temperature;
  return long_sum(n, [&](int i) {
    const Floats values = exp_nonpositive((load_some(logits + i, n - i, -kInfinity) - top) * inverse);
    store_some(weights + i, n - i, values);
    return values;
  });
}

double weight_above(const float* logits, const float* weights, int n, Rank rank) {
  const Ints lanes = lane_numbers();
  return long_sum(n, [&](int i) {
    const Floats values = load_some(logits + i, n - i);
    const Ints above = (values > rank.logit) | ((values == rank.logit) & (lanes + i < rank.token));
    return Floats(Ints(load_some(weights + i, n - i)) & above);
  });
}

int find_contender(const float* logits, const float* weights, int from, int n, float floor, NoiseKey key,
                   float best) {
  const Ints lanes = lane_numbers();
  const float bar = best * 0x1.ffp-32f;  // a shade under 2^-31, so that rounding never hides a winner
  return find_first(from, n, [&](int i) {
    const Floats noise = to_floats(Ints(noise_bits(Words(lanes + i), key) >> 1));
    return (load_some(weights + i, n - i) > noise * bar) & (load_some(logits + i, n - i) >= floor);
  });
}

}  // namespace
}  // namespace longstride
