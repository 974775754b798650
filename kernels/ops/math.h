// Sums and exponentials with one result on every instruction set.
#pragma once

#include "simd/vector.h"

namespace longstride {
namespace {

constexpr int kSumLanes = 16;

// Sums term(i), a vector of elements i onwards, for i in [begin, end). Element i goes to virtual lane
// i mod 16, and the lanes meet in one fixed tree. `begin` is a multiple of 16; lanes past `end` must be 0.
template <class Term>
LS_INLINE float ordered_sum(int begin, int end, Term term) {
  Floats sums[kSumLanes / kLanes] = {};
  for (int i = begin; i < end; i += kSumLanes) {
    LS_UNROLL for (int v = 0; v < kSumLanes / kLanes; ++v) {
      if (i + v * kLanes < end) sums[v] += term(i + v * kLanes);
    }
  }
  float lanes[kSumLanes];
  std::memcpy(lanes, sums, sizeof lanes);
  LS_UNROLL for (int width = kSumLanes / 2; width > 0; width /= 2) {
    LS_UNROLL for (int i = 0; i < width; ++i) lanes[i] += lanes[i + width];
  }
  return lanes[0];
}

// e^x for x <= 0, within 3 units in the last place. Exactly 0 below -80, which keeps clear of subnormals.
LS_INLINE Floats exp_nonpositive(Floats x) {
  const Floats clamped = max(splat(-80.0f), x);
  const Floats shifted = fma(clamped, splat(0x1.715476p0f), splat(kRounder));  // x / ln 2
  const Floats doublings = shifted - kRounder;
  Floats rest = fma(doublings, splat(-0x1.62e430p-1f), clamped);  // ln 2, in two parts
  rest = fma(doublings, splat(0x1.05c610p-29f), rest);
  Floats series = splat(1.0f / 720);
  constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  LS_UNROLL for (float term : kTerms) series = fma(series, rest, splat(term));
  const Floats power = Floats((Words(shifted) + 127u) << 23);
  return x < -80.0f ? Floats{} : series * power;
}

// y * sigmoid(x)
LS_INLINE Floats times_sigmoid(Floats y, Floats x) {
  const Floats decay = exp_nonpositive(-abs(x));
  return (x < 0.0f ? y * decay : y) / (decay + 1.0f);
}

// The cache holds finite numbers only, even for NaN: zero times a masked value must be zero.
LS_INLINE Floats saturate(Floats x) { return min(max(x, splat(-65504.0f)), splat(65504.0f)); }

float maximum(const float* x, int n) {
  constexpr int kChains = 4;  // hides the comparison's latency
  Floats tops[kChains];
  for (Floats& top : tops) top = splat(-kInfinity);
  Ints unordered{};
  const auto take = [&](Floats& top, Floats values) {
    top = max(values, top);
    unordered |= values != values;
  };
  int i = 0;
  for (; i + kChains * kLanes <= n; i += kChains * kLanes) {
    LS_UNROLL for (int c = 0; c < kChains; ++c) take(tops[c], load(x + i + c * kLanes));
  }
  for (; i < n; i += kLanes) take(tops[0], load_some(x + i, n - i, -kInfinity));
  if (any(unordered)) return __builtin_nanf("");
  const Floats lanes = max(max(tops[0], tops[1]), max(tops[2], tops[3]));
  float top = lanes[0];
  LS_UNROLL for (int lane = 1; lane < kLanes; ++lane) top = max(float(lanes[lane]), top);
  return top + 0.0f;  // which zero wins depends on the lanes: make it +0
}

}  // namespace
}  // namespace longstride
