// The intrinsics that simd/avx512.h uses, as plain loops, so that its logic runs on any x86 processor.
#pragma once

#include <cstdint>

#include "tests/reference_half.h"

using __m128i = long long __attribute__((vector_size(16)));
using __m256i = long long __attribute__((vector_size(32)));
using __m512i = long long __attribute__((vector_size(64)));
using __m512 = float __attribute__((vector_size(64)));
using __mmask16 = uint16_t;

constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

// Inlined into the unrolled tiles, these loops would take minutes to compile.
#define LS_EMULATED static __attribute__((noinline))

namespace longstride::emulated {
using Bytes = uint8_t __attribute__((vector_size(64)));
using SignedBytes = int8_t __attribute__((vector_size(64)));
using Halves = uint16_t __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(64)));
}  // namespace longstride::emulated

LS_EMULATED __m512 _mm512_set1_ps(float x) {
  __m512 result{};
  for (int i = 0; i < 16; ++i) result[i] = x;
  return result;
}

LS_EMULATED __m512i _mm512_set1_epi32(int x) {
  longstride::emulated::Words result{};
  for (int i = 0; i < 16; ++i) result[i] = uint32_t(x);
  return __m512i(result);
}

LS_EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

LS_EMULATED __m512 _mm512_cvtph_ps(__m256i x) {
  const auto halves = longstride::emulated::Halves(x);
  __m512 result{};
  for (int i = 0; i < 16; ++i) result[i] = longstride::testing::from_half(halves[i]);
  return result;
}

LS_EMULATED __m256i _mm512_cvtps_ph(__m512 x, int rounding) {
  if (rounding != _MM_FROUND_TO_NEAREST_INT) __builtin_trap();
  longstride::emulated::Halves result{};
  for (int i = 0; i < 16; ++i) result[i] = longstride::testing::to_half(x[i]);
  return __m256i(result);
}

LS_EMULATED __m128i _mm512_cvtepi32_epi8(__m512i x) {
  uint8_t __attribute__((vector_size(16))) result{};
  for (int i = 0; i < 16; ++i) result[i] = uint8_t(longstride::emulated::Words(x)[i]);
  return __m128i(result);
}

LS_EMULATED __mmask16 _mm512_test_epi32_mask(__m512i a, __m512i b) {
  const auto both = longstride::emulated::Words(a & b);
  __mmask16 mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (both[i] != 0) << i;
  return mask;
}

// Each byte of `b` picks one of the 16 bytes of `a` in its own quarter, or 0 if its top bit is set.
LS_EMULATED __m512i _mm512_shuffle_epi8(__m512i a, __m512i b) {
  const auto table = longstride::emulated::Bytes(a);
  auto bytes = longstride::emulated::Bytes(b);
  for (int i = 0; i < 64; ++i) bytes[i] = bytes[i] & 128 ? 0 : table[i / 16 * 16 + bytes[i] % 16];
  return __m512i(bytes);
}

// Each lane gains four products of an unsigned byte of `a` and a signed byte of `b`, and may wrap.
LS_EMULATED __m512i _mm512_dpbusd_epi32(__m512i sums, __m512i a, __m512i b) {
  auto result = longstride::emulated::Words(sums);
  const auto unsigned_bytes = longstride::emulated::Bytes(a);
  const auto signed_bytes = longstride::emulated::SignedBytes(b);
  for (int i = 0; i < 64; ++i) result[i / 4] += uint32_t(unsigned_bytes[i] * signed_bytes[i]);
  return __m512i(result);
}

// The same with two products of signed 16-bit numbers.
LS_EMULATED __m512i _mm512_dpwssd_epi32(__m512i sums, __m512i a, __m512i b) {
  using Shorts = int16_t __attribute__((vector_size(64)));
  auto result = longstride::emulated::Words(sums);
  const auto left = Shorts(a), right = Shorts(b);
  for (int i = 0; i < 32; ++i) result[i / 2] += uint32_t(left[i] * right[i]);
  return __m512i(result);
}
