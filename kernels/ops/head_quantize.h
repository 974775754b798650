// One head's queries, keys and values to 8 bits, within the bounds that `QueryGroup` promises.
//
// Each is first rotated, which spreads an outlier over all dimensions and leaves dot products as they are.
// The rotation flips some signs and then applies a Hadamard transform, without its division by sqrt(n).
#pragma once

#include "ops/math.h"

namespace longstride {
namespace {

// Four lanes on every instruction set.
using Quad = float __attribute__((vector_size(16)));
using PanelFloats = Floats[kPanelVectors];  // 32 numbers

// Lane i of the result is lane i ^ kDistance.
template <int kDistance>
LS_INLINE Floats swap_lanes(Floats x) {
#ifdef __clang__
  Floats swapped{};
  LS_UNROLL for (int i = 0; i < kLanes; ++i) swapped[i] = x[i ^ kDistance];
  return swapped;
#else
  return __builtin_shuffle(x, lane_numbers() ^ kDistance);  // GCC would move the lanes one by one
#endif
}

LS_INLINE float largest_lane(Floats x) {
  if constexpr (kLanes > 8) x = max(x, swap_lanes<8 % kLanes>(x));
  if constexpr (kLanes > 4) x = max(x, swap_lanes<4 % kLanes>(x));
  x = max(x, swap_lanes<2>(x));
  return max(x, swap_lanes<1>(x))[0];
}

// Adds 16 or 32 numbers down to four, by halves: lane i sums those whose index is i modulo 4.
template <int kVectors>
LS_INLINE Quad fold(const Floats (&x)[kVectors]) {
  Floats sums[kVectors];
  LS_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = x[v];
  LS_UNROLL for (int width = kVectors / 2; width > 0; width /= 2) {
    LS_UNROLL for (int v = 0; v < width; ++v) sums[v] += sums[v + width];
  }
  Floats sum = sums[0];
  if constexpr (kLanes > 8) sum += swap_lanes<8 % kLanes>(sum);
  if constexpr (kLanes > 4) sum += swap_lanes<4 % kLanes>(sum);
  return load<Quad>(&sum);
}

LS_INLINE Ints nearest(Floats x, Floats factor) {
  return Ints(Words(fma(x, factor, splat(kRounder))) - kRounderBits);
}

// The transform's order: the largest power of two that divides the padded head size.
LS_INLINE int hadamard_order(int padded_size) { return padded_size & -padded_size; }

// Without these signs, the transform would turn a flat vector into one outlier.
LS_INLINE Floats flip_signs(Floats x, int d) {
  Words hash = Words(lane_numbers() + (d + 1)) * 0x9E3779B1u;
  hash = (hash ^ (hash >> 15)) * 0x85EBCA6Bu;
  return Floats(Words(x) ^ (hash & 0x80000000u));
}

template <int kDistance>
LS_INLINE Floats butterflies(Floats x) {
  if constexpr (kDistance >= kLanes) {
    return x;
  } else {
    const Words signs = Words((lane_numbers() & kDistance) != 0) & 0x80000000u;
    return butterflies<2 * kDistance>(swap_lanes<kDistance>(x) + Floats(Words(x) ^ signs));
  }
}

void hadamard(float* x, int padded_size) {
  for (int d = 0; d < padded_size; d += kPanel) {
    PanelFloats block;
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) block[v] = butterflies<1>(load(x + d + v * kLanes));
    LS_UNROLL for (int distance = 1; distance < kPanelVectors; distance *= 2) {
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        if (v & distance) continue;
        const Floats low = block[v], high = block[v + distance];
        block[v] = low + high;
        block[v + distance] = low - high;
      }
    }
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(x + d + v * kLanes, block[v]);
  }
  for (int distance = kPanel; distance < hadamard_order(padded_size); distance *= 2) {
    for (int run = 0; run < padded_size; run += 2 * distance) {
      for (int d = run; d < run + distance; d += kLanes) {
        const Floats low = load(x + d), high = load(x + d + distance);
        store(x + d, low + high);
        store(x + d + distance, low - high);
      }
    }
  }
}

// Writes the padded head size to `out`. What the cache will hold is saturated first.
template <bool kSaturates>
LS_INLINE void rotate_head(const float* x, int size, float* out) {
  for (int d = 0; d < round_up(size, kPanel); d += kLanes) {
    const Floats numbers = d < size ? load_some(x + d, size - d) : Floats{};
    store(out + d, flip_signs(kSaturates ? saturate(numbers) : numbers, d));
  }
  hadamard(out, round_up(size, kPanel));
}

// The least scale. It keeps the products of scales and weights clear of subnormals.
constexpr float kLeastScale = 0x1p-40f;

// The scale at which no level of `x` is over 127 nor, if kPairs, any pair's sum.
template <bool kPairs>
LS_INLINE float scale_for_levels(const float* x, int padded_size) {
  Floats bound{};
  for (int d = 0; d < padded_size; d += kLanes) {
    const Floats numbers = load(x + d);
    bound = max(bound, kPairs ? max(abs(numbers), abs(numbers + swap_lanes<1>(numbers))) : abs(numbers));
  }
  return max(kLeastScale, largest_lane(bound) * (1.0f / 127));
}

// The scale at which no half of a group has a norm over kNorm. It is not finite if some of `x` is not.
template <int kNorm>
LS_INLINE float scale_for_norms(const float* x, int padded_size) {
  float largest = 0, total = 0;
  for (int d = 0; d < padded_size; d += kGroup) {
    PanelFloats squares;
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      squares[v] = load(x + d + v * kLanes) * load(x + d + v * kLanes);
    }
    const Quad sums = fold(squares);
    const float even = sums[0] + sums[1], odd = sums[2] + sums[3];
    largest = max(largest, max(even, odd));
    total += even + odd;
  }
  // Rounding 16 numbers can add 2 to their norm.
  return total < kInfinity ? __builtin_sqrtf(largest) * (1.0f / (kNorm - 2)) : total;
}

// Writes 32 codes, each level + 128.
LS_INLINE void store_codes(uint8_t* codes, const float* x, float inverse) {
  Ints numbers[kPanelVectors];
  LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    numbers[v] = nearest(load(x + v * kLanes), splat(inverse)) + 128;
  }
  store_bytes(codes, numbers);
}

// Each of the three returns its scale, and takes the padded head size of `scratch`.
LS_INLINE float quantize_key(const float* key, int size, int slot, uint8_t* keys, float* scratch) {
  const int padded_size = round_up(size, kGroup);
  rotate_head<true>(key, size, scratch);
  const float scale =
      max(scale_for_levels<false>(scratch, padded_size), scale_for_norms<190>(scratch, padded_size));
  for (int d = 0; d < padded_size; d += kGroup) {
    uint8_t codes[kGroup];
    store_codes(codes, scratch + d, 1.0f / scale);
    LS_UNROLL for (int i = 0; i < kGroup; i += kStep) {
      std::memcpy(keys + (d + i) * kPageSlots + slot * kStep, codes + i, kStep);
    }
  }
  return scale;
}

LS_INLINE float quantize_value(const float* value, int size, int slot, uint8_t* values, float* scratch) {
  const int padded_size = round_up(size, kPanel);
  rotate_head<true>(value, size, scratch);
  const float scale = scale_for_levels<false>(scratch, padded_size);
  const uint32_t shift = slot % kStep * 8;
  for (int d = 0; d < padded_size; d += kLanes) {
    uint8_t* words = values + d / kPanel * kKvBlockBytes + (slot / kStep * kPanel + d % kPanel) * kStep;
    const Words levels = Words(nearest(load(scratch + d), splat(1.0f / scale))) & 0xFFu;
    store(words, (load<Words>(words) & ~(0xFFu << shift)) | levels << shift);
  }
  return scale;
}

// Group g goes to out[g * stride]. A query that is not finite gets levels of zero and a scale of NaN.
LS_INLINE float quantize_query(const float* query, int size, QueryGroup* out, size_t stride, float* scratch) {
  const int padded_size = round_up(size, kGroup);
  rotate_head<false>(query, size, scratch);
  const float for_norms = scale_for_norms<172>(scratch, padded_size);
  const float scale = max(scale_for_levels<true>(scratch, padded_size), for_norms);
  for (int d = 0; d < padded_size; d += kGroup, out += stride) {
    if (!(for_norms < kInfinity)) {
      *out = {};
      continue;
    }
    Ints bytes[kPanelVectors];
    PanelFloats levels;
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const Ints numbers = nearest(load(scratch + d + v * kLanes), splat(1.0f / scale));
      bytes[v] = numbers & 0xFF;
      levels[v] = to_floats(numbers);
    }
    store_bytes(reinterpret_cast<uint8_t*>(out->values), bytes);
    const Quad sums = fold(levels);
    const int32_t even = -128 * int32_t(sums[0] + sums[1]), odd = -128 * int32_t(sums[2] + sums[3]);
    out->lane_starts[0] = int16_t(even);
    out->lane_starts[1] = int16_t(odd);
    out->start = even + odd;
  }
  return for_norms < kInfinity ? scale : __builtin_nanf("");
}

}  // namespace
}  // namespace longstride
