// The two intrinsics that simd/avxvnni.h adds to AVX2, as plain loops.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace longstride::emulated {

// Each lane gains the products of its elements of `a` and `b`, and may wrap.
template <class A, class B>
static __attribute__((noinline)) __m256i add_products(__m256i sums, __m256i a, __m256i b) {
  uint32_t lanes[8];
  A left[32 / sizeof(A)];
  B right[32 / sizeof(B)];
  std::memcpy(lanes, &sums, 32);
  std::memcpy(left, &a, 32);
  std::memcpy(right, &b, 32);
  for (size_t i = 0; i < 32 / sizeof(A); ++i) lanes[i * sizeof(A) / 4] += uint32_t(left[i] * right[i]);
  std::memcpy(&sums, lanes, 32);
  return sums;
}

}  // namespace longstride::emulated

#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm256_dpbusd_avx_epi32 longstride::emulated::add_products<uint8_t, int8_t>
#define _mm256_dpwssd_avx_epi32 longstride::emulated::add_products<int16_t, int16_t>
