// AVX-512 with VNNI: Intel servers since Cascade Lake, AMD since Zen 4.
#pragma once

#ifdef LONGSTRIDE_EMULATE_AVX512
#include "tests/emulated_avx512.h"
#else
#include <immintrin.h>
#endif

namespace longstride {
constexpr int kLanes = 16;
constexpr int kFloatTileRows = 8;  // 16 sums hide the latency of two FMA units
}  // namespace longstride

#include "simd/vector.h"

namespace longstride {
namespace {

LS_INLINE Floats splat(float x) { return _mm512_set1_ps(x); }
LS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
LS_INLINE Floats load_halves(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }
LS_INLINE void store_halves(void* to, Floats x) { store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
LS_INLINE void store_bytes(uint8_t* to, const Ints (&x)[kPanelVectors]) {
  LS_UNROLL for (int v = 0; v < 2; ++v) store(to + v * kLanes, _mm512_cvtepi32_epi8(__m512i(x[v])));
}
LS_INLINE bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)) != 0; }
LS_INLINE Words look_up(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

LS_INLINE Ints broadcast(const void* from) { return Ints(_mm512_set1_epi32(load<int32_t>(from))); }
LS_INLINE Ints add_dots(Ints sums, Words weights, Ints inputs) {
  sums = Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
#ifndef LONGSTRIDE_EMULATE_AVX512
  asm("" : "+v"(sums));  // or GCC moves the sums between registers in mid-tile
#endif
  return sums;
}

LS_INLINE Ints add_word_dots(Ints sums, Ints a, Ints b) {
  return Ints(_mm512_dpwssd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
}

}  // namespace
}  // namespace longstride

#include "simd/vnni_attention.h"
#include "simd/vnni_dots.h"
