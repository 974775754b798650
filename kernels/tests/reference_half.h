// IEEE binary16 from its definition, sharing no bit tricks with the kernels.
#pragma once

#include <math.h>

#include <cstdint>

namespace longstride::testing {

static inline float from_half(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float magnitude = fraction ? NAN : INFINITY;
  if (exponent == 0) magnitude = float(fraction) * 0x1p-24f;
  if (exponent > 0 && exponent < 31) magnitude = float(1024 + fraction) * float(1 << exponent) * 0x1p-25f;
  return bits & 0x8000 ? -magnitude : magnitude;
}

// The nearest half, with ties to even.
static inline uint16_t to_half(float x) {
  const int sign = __builtin_signbit(x) ? 0x8000 : 0;
  const float magnitude = fabsf(x);
  if (x != x) return uint16_t(sign | 0x7E00);
  if (magnitude >= 65520) return uint16_t(sign | 0x7C00);
  const int exponent = magnitude < 0x1p-14f ? -14 : ilogbf(magnitude);
  return uint16_t(sign | ((exponent + 14) * 1024 + int(rintf(ldexpf(magnitude, 10 - exponent)))));
}

}  // namespace longstride::testing
