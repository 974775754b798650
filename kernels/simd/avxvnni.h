// AVX2 with AVX-VNNI: Intel's laptops and desktops since Alder Lake.
#pragma once

#define LONGSTRIDE_AVX_VNNI
#include "simd/avx2.h"

#ifdef LONGSTRIDE_EMULATE_AVX_VNNI
#include "tests/emulated_avxvnni.h"
#endif

namespace longstride {
namespace {

LS_INLINE Ints add_dots(Ints sums, Words weights, Ints inputs) {
  sums = Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(weights), __m256i(inputs)));
  pin(sums);
  return sums;
}
LS_INLINE Ints add_word_dots(Ints sums, Ints a, Ints b) {
  return Ints(_mm256_dpwssd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
}

}  // namespace
}  // namespace longstride

#include "simd/vnni_attention.h"
#include "simd/vnni_dots.h"
