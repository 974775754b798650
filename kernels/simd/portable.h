// Plain C++ for any little-endian processor. Slow, and the definition of what the others must compute.
#pragma once

namespace longstride {
constexpr int kLanes = 4;
constexpr int kFloatTileRows = 2;
}  // namespace longstride

#include "simd/vector.h"

namespace longstride {
namespace {

LS_INLINE Floats splat(float x) { return Floats{x, x, x, x}; }
LS_INLINE Floats fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
LS_INLINE void store_bytes(uint8_t* to, const Ints (&x)[kPanelVectors]) {
  for (int i = 0; i < kPanel; ++i) to[i] = uint8_t(x[i / kLanes][i % kLanes]);
}
LS_INLINE bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }

// Moved to a float's bit positions, a half is 2^112 too small, subnormal or not.
LS_INLINE Floats load_halves(const void* from) {
  Words bits{};
  for (int i = 0; i < kLanes; ++i) bits[i] = load<Half>(static_cast<const uint8_t*>(from) + 2 * i);
  const Words magnitude = (bits & 0x7FFFu) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x0F800000u ? magnitude | 0x7F800000u : finite) | (bits & 0x8000u) << 16);
}

LS_INLINE void store_halves(void* to, Floats x) {
  const Words magnitude = Words(abs(x));
  const Words normal = (magnitude - (112u << 23) + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
  const Words subnormal = Words(abs(x) + 0.5f) - Words(splat(0.5f));  // floats near 0.5 are 2^-24 apart
  const Words too_large = magnitude > 0x7F800000u ? Words{} + 0x7E00u : Words{} + 0x7C00u;
  const Words bits = abs(x) < 0x1p-14f ? subnormal : abs(x) < 0x1p16f ? normal : too_large;
  for (int i = 0; i < kLanes; ++i) {
    store(static_cast<uint8_t*>(to) + 2 * i, Half(bits[i] | (Words(x)[i] >> 16 & 0x8000u)));
  }
}

template <Format kFormat>
constexpr int kTileRows = 1;

template <Format kFormat, int kRows>
LS_INLINE void multiply_tile(const uint8_t* group, const float* scales, const Activations* x, float* totals) {
  int32_t sums[kPanel];
  for (int32_t& sum : sums) sum = x->start;
  for (int step = 0; step < kGroup; step += kStep) {
    for (int c = 0; c < kPanel; ++c) {
      for (int i = 0; i < kStep; ++i)
        sums[c] += int(code_at(kFormat, group, c, step + i)) * x->values[step + i];
    }
  }
  for (int c = 0; c < kPanel; c += kLanes) add_scaled(totals + c, load<Ints>(sums + c), scales + c, x->scale);
}

}  // namespace
}  // namespace longstride

#include "simd/portable_attention.h"
