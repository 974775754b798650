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

LS_INLINE StepInts add_neighbours(StepInts a, StepInts b) {
  return StepInts{a[0], a[2], b[0], b[2]} + StepInts{a[1], a[3], b[1], b[3]};
}

// The sums of the magnitudes of the even and of the odd pairs of 16 values, in lanes 0 and 2.
LS_INLINE StepFloats lane_magnitudes(const float* x) {
  StepFloats total = StepFloats(magnitude(load<StepFloats>(x)));
  LS_UNROLL for (int i = 1; i < kSteps / 2; ++i) total +=
      StepFloats(magnitude(load<StepFloats>(x + i * kStep)));
  return pair_sums(total);
}

// The scale at which the largest magnitude among `tops` and `bound` becomes 127.
LS_INLINE float scale_for(Ints tops, StepInts bound) {
  StepInts quarters[kLanes / 4];
  std::memcpy(quarters, &tops, sizeof tops);
  LS_UNROLL for (StepInts quarter : quarters) bound = max(bound, quarter);
  bound = max(bound, StepInts{bound[2], bound[3], bound[0], bound[1]});
  return StepFloats(max(bound, StepInts{bound[1], bound[0], bound[3], bound[2]}))[0] * (1.0f / 127);
}

// Rounds a group of finite values, and adds up the four steps of each half of it.
LS_INLINE void round_to_bytes(const float* x, float inverse, int8_t* bytes, StepInts* half_sums) {
  Ints rounded[kPanelVectors], low_bytes[kPanelVectors];
  LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    rounded[v] = Ints(Words(load(x + v * kLanes) * inverse + kRounder) - kRounderBits);
    low_bytes[v] = rounded[v] & 255;
  }
  store_bytes(reinterpret_cast<uint8_t*>(bytes), low_bytes);
  LS_UNROLL for (int half = 0; half < 2; ++half) {
    Ints total{};
    LS_UNROLL for (int v = 0; v < kPanelVectors / 2; ++v) total += rounded[half * kPanelVectors / 2 + v];
    StepInts quarters[kLanes / 4];
    std::memcpy(quarters, &total, sizeof total);
    half_sums[half] = StepInts{};
    LS_UNROLL for (StepInts quarter : quarters) half_sums[half] += quarter;
  }
}

LS_INLINE float group_scale(const float* x) {
  Ints tops{};
  LS_UNROLL for (int i = 0; i < kGroup; i += kLanes) {
    const Floats values = load(x + i);
    using Pairs = uint64_t __attribute__((vector_size(sizeof values)));
    const Floats partners = Floats(Pairs(values) >> 32);  // of the even lanes. The odd ones add 0
    tops = max(tops, max(Ints(abs(values)), Ints(abs(values + partners))));
  }
  // Rounding eight values can add 4 to their total, and rounding a pair 1.
  const auto half = [&](int at) LS_LAMBDA { return magnitude(lane_magnitudes(x + at) * (127.0f / 251)); };
  return scale_for(tops, max(half(0), half(kGroup / 2)));
}

LS_INLINE bool is_usable(float scale) { return scale > 0x1p-100f && scale < kInfinity; }

LS_INLINE void quantize_group(const float* x, float scale, int offset, Activations& out) {
  if (!is_usable(scale)) return void(out = {{}, {}, 0, scale});
  StepInts halves[2];
  round_to_bytes(x, 1.0f / scale, out.values, halves);
  const StepInts starts = add_neighbours(halves[0], halves[1]) * -offset;
  LS_UNROLL for (int i = 0; i < 4; ++i) out.lane_starts[i / 2][i % 2] = int16_t(starts[i]);
  out.start = starts[0] + starts[1] + starts[2] + starts[3];
  out.scale = scale;
}

void quantize(const float* x, int n, Format format, Activations* out, size_t stride) {
  constexpr int kAhead = 8;  // groups whose scales are found first, so that their long chains overlap
  const int whole = n / kGroup, offset = weight_offset(format);
  for (int first = 0; first < whole; first += kAhead) {
    const int count = min(kAhead, whole - first);
    float scales[kAhead];
    for (int g = 0; g < count; ++g) scales[g] = group_scale(x + (first + g) * kGroup);
    for (int g = 0; g < count; ++g)
      quantize_group(x + (first + g) * kGroup, scales[g], offset, out[(first + g) * stride]);
  }
  if (n % kGroup == 0) return;
  float padded[kGroup] = {};
  std::memcpy(padded, x + whole * kGroup, n % kGroup * sizeof(float));
  quantize_group(padded, group_scale(padded), offset, out[whole * stride]);
}

LS_INLINE float superblock_scale(const float* x) {
  Ints tops{};
  StepInts bound{};
  for (const float* end = x + kSuperblock; x < end; x += kGroup / 2) {
    LS_UNROLL for (int i = 0; i < kGroup / 2; i += kLanes) tops = max(tops, Ints(abs(load(x + i))));
    bound = max(bound, magnitude(lane_magnitudes(x)));
  }
  return scale_for(tops, magnitude(StepFloats(bound) * (127.0f / 507)));  // rounding eight values can add 4
}

void quantize_super(const float* x, Format format, SuperActivations* out) {
  const float scale = superblock_scale(x);
  if (!is_usable(scale)) return void(*out = {{}, {}, {}, scale});
  const float inverse = 1.0f / scale;
  StepInts sums[4];  // of the 16 halves of groups
  for (int four = 0; four < 4; ++four) {
    StepInts parts[4];
    LS_UNROLL for (int g = 0; g < 2; ++g) {
      const int at = (2 * four + g) * kGroup;
      round_to_bytes(x + at, inverse, out->values + at, parts + 2 * g);
    }
    sums[four] = add_neighbours(add_neighbours(parts[0], parts[1]), add_neighbours(parts[2], parts[3]));
    store(out->starts[4 * four], sums[four] * -weight_offset(format) & 0xFFFF);
  }
  if (inner_scales(format) == kSuperGroups) {
    LS_UNROLL for (int i = 0; i < 2; ++i) sums[i] = add_neighbours(sums[2 * i], sums[2 * i + 1]);
    sums[2] = sums[3] = StepInts{};
  }
  LS_UNROLL for (int i = 0; i < 16; ++i) out->sums[i] = int16_t(sums[i / 4][i % 2 * 2 + i % 4 / 2]);
  out->scale = scale;
}

}  // namespace
}  // namespace longstride
