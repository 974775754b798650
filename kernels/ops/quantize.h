// Activations to int8, within the bounds that `Activations` promises.
#pragma once

#include "simd/vector.h"

namespace longstride {
namespace {

// One step of a group. Four lanes on every instruction set, so the float sums have one order.
using StepFloats = float __attribute__((vector_size(16)));
using StepInts = int32_t __attribute__((vector_size(16)));

template <class Step>
LS_INLINE Step pair_sums(Step x) {
  return x + Step{x[1], x[0], x[3], x[2]};
}
// As integers, magnitudes order as they do as floats and NaN is the largest, so it reaches the scale.
LS_INLINE StepInts magnitude(StepFloats x) { return StepInts(x) & 0x7FFFFFFF; }

LS_INLINE float group_scale(const float* x) {
  StepInts bound{};
  LS_UNROLL for (int half = 0; half < 2; ++half) {
    StepFloats total{};
    LS_UNROLL for (int i = 0; i < kSteps / 2; ++i) {
      const StepFloats step = load<StepFloats>(x + half * kGroup / 2 + i * kStep);
      bound = max(bound, max(magnitude(step), magnitude(pair_sums(step))));
      total += StepFloats(magnitude(step));
    }
    // Rounding eight values can add 4 to their total, and rounding a pair 1.
    bound = max(bound, magnitude(pair_sums(total) * (127.0f / 251)));
  }
  const int32_t largest = max<int32_t>(max<int32_t>(bound[0], bound[1]), max<int32_t>(bound[2], bound[3]));
  return load<float>(&largest) * (1.0f / 127);
}

LS_INLINE void quantize_group(const float* x, int offset, Activations& out) {
  const float scale = group_scale(x);
  const float inverse = scale > 0x1p-100f ? 1.0f / scale : 0.0f;
  uint32_t rounded[kGroup];
  LS_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    store(rounded + i, Words(load(x + i) * inverse + kRounder) - kRounderBits);
  }
  for (int i = 0; i < kGroup; ++i) out.values[i] = int8_t(rounded[i]);

  using StepWords = uint32_t __attribute__((vector_size(16)));  // unsigned: NaN's bits may wrap
  uint32_t start = 0;
  LS_UNROLL for (int half = 0; half < 2; ++half) {
    StepWords total{};
    LS_UNROLL for (int i = 0; i < kSteps / 2; ++i) {
      total += load<StepWords>(rounded + half * kGroup / 2 + i * kStep);
    }
    total = pair_sums(total) * uint32_t(-offset);
    out.lane_starts[half][0] = int16_t(total[0]);
    out.lane_starts[half][1] = int16_t(total[2]);
    start += total[0] + total[2];
  }
  out.start = scale < kInfinity ? int32_t(start) : 0;
  out.scale = scale;
}

void quantize(const float* x, int n, Format format, Activations* out, size_t stride) {
  for (int at = 0; at < n; at += kGroup, out += stride) {
    float padded[kGroup];
    const float* group = x + at;
    if (n - at < kGroup) {
      for (int i = 0; i < kGroup; ++i) padded[i] = at + i < n ? x[at + i] : 0;
      group = padded;
    }
    quantize_group(group, weight_offset(format), *out);
  }
}

}  // namespace
}  // namespace longstride
