// The cheap ops between matrix products.
#pragma once

#include "ops/math.h"

namespace longstride {
namespace {

template <class Combine>
LS_INLINE void elementwise(const float* a, const float* b, int n, float* out, Combine combine) {
  int i = 0;
  for (; i + kLanes <= n; i += kLanes) store(out + i, combine(load(a + i), load(b + i)));
  if (i < n) store_some(out + i, n - i, combine(load_some(a + i, n - i), load_some(b + i, n - i)));
}

void rms_norm(const float* x, const float* weight, int n, float epsilon, float* out) {
  const float squares = ordered_sum(0, n, [&](int i) {
    const Floats values = load_some(x + i, n - i);
    return values * values;
  });
  const float factor = 1.0f / __builtin_sqrtf(squares / float(n) + epsilon);
  elementwise(x, weight, n, out, [&](Floats values, Floats weights) { return values * factor * weights; });
}

void layer_norm(const float* x, const float* weight, const float* bias, int n, float epsilon, float* out) {
  const float mean = ordered_sum(0, n, [&](int i) { return load_some(x + i, n - i); }) / float(n);
  const auto centred = [&](int i) LS_LAMBDA { return load_some(x + i, n - i, mean) - mean; };
  const float squares = ordered_sum(0, n, [&](int i) { return centred(i) * centred(i); });
  const float factor = 1.0f / __builtin_sqrtf(squares / float(n) + epsilon);
  for (int i = 0; i < n; i += kLanes) {
    const int left = n - i;
    store_some(out + i, left,
               fma(centred(i) * factor, load_some(weight + i, left), load_some(bias + i, left)));
  }
}

void rotate(const float* x, const float* rotation, int n, float* out) {
  const int half = n / 2;
  for (int i = 0; i < half; i += kLanes) {
    const int left = half - i;
    const Floats a = load_some(x + i, left), b = load_some(x + half + i, left);
    const Floats cosine = load_some(rotation + i, left), sine = load_some(rotation + half + i, left);
    store_some(out + i, left, a * cosine - b * sine);
    store_some(out + half + i, left, b * cosine + a * sine);
  }
}

void add(const float* a, const float* b, int n, float* out) {
  elementwise(a, b, n, out, [](Floats x, Floats y) { return x + y; });
}

void multiply(const float* a, const float* b, int n, float* out) {
  elementwise(a, b, n, out, [](Floats x, Floats y) { return x * y; });
}

void scale(const float* x, float factor, int n, float* out) {
  elementwise(x, x, n, out, [&](Floats values, Floats) { return values * factor; });
}

void soft_cap(const float* x, float cap, int n, float* out) {
  const float rate = -2.0f / cap;
  elementwise(x, x, n, out, [&](Floats values, Floats) {
    const Floats decay = exp_nonpositive(abs(values) * rate);
    const Floats size = (1.0f - decay) / (1.0f + decay) * cap;
    return (values < 0.0f ? -size : size) + values * 0.0f;  // an overflow stays visible, as NaN
  });
}

void swiglu(const float* gate, const float* up, int n, float* out) {
  elementwise(gate, up, n, out, [](Floats x, Floats y) { return times_sigmoid(x, x) * y; });
}

// (1 + tanh(z)) / 2 is sigmoid(2z).
LS_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;  // 2 * sqrt(2 / pi)
  return times_sigmoid(x, x * (x * x * kCubic + kLinear));
}

// x times the normal distribution's integral up to x, within 2e-6. The tail is one over the 16th power of a
// polynomial (Abramowitz and Stegun, 7.1.28), which needs no exponential.
LS_INLINE Floats gelu(Floats x) {
  const Floats z = abs(x) * 0.70710678f;  // far out the power overflows, which rightly leaves no tail
  Floats power = splat(0.0000430638f);
  constexpr float kTerms[] = {0.0002765672f, 0.0001520143f, 0.0092705272f,
                              0.0422820123f, 0.0705230784f, 1.0f};
  LS_UNROLL for (float term : kTerms) power = fma(power, z, splat(term));
  LS_UNROLL for (int i = 0; i < 4; ++i) power *= power;
  return max(x, Floats{}) - abs(x) * 0.5f / power;
}

void geglu(const float* gate, const float* up, int n, float* out) {
  elementwise(gate, up, n, out, [](Floats x, Floats y) { return gelu_tanh(x) * y; });
}

void activate(const float* x, Activation function, int n, float* out) {
  switch (function) {
    case Activation::gelu:
      return elementwise(x, x, n, out, [](Floats values, Floats) { return gelu(values); });
    case Activation::gelu_tanh:
      return elementwise(x, x, n, out, [](Floats values, Floats) { return gelu_tanh(values); });
    case Activation::tanh:
      return soft_cap(x, 1, n, out);
    case Activation::sigmoid:
      return elementwise(x, x, n, out, [](Floats values, Floats) { return times_sigmoid(splat(1), values); });
  }
}

void sigmoid_gate(const float* gate, const float* up, int n, float* out) {
  elementwise(gate, up, n, out, [](Floats x, Floats y) { return times_sigmoid(y, x); });
}

void clamped_swiglu(const float* gate, const float* up, int n, float* out) {
  elementwise(gate, up, n, out, [](Floats x, Floats y) {
    // Written as comparisons, which NaN fails, so that it stays visible.
    x = x > 7.0f ? splat(7.0f) : x;
    y = y > 7.0f ? splat(7.0f) : y;
    y = y < -7.0f ? splat(-7.0f) : y;
    return times_sigmoid(x, x * 1.702f) * (y + 1.0f);
  });
}

void to_halves(const float* x, int n, Half* out) {
  for (int i = 0; i < n; i += kLanes) store_halves(out + i, saturate(load_some(x + i, n - i)));
}

void from_halves(const Half* x, int n, float* out) {
  for (int i = 0; i < n; i += kLanes) store_some(out + i, n - i, load_halves(x + i));
}

}  // namespace
}  // namespace longstride
