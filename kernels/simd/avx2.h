// AVX2 with FMA and F16C: x86 processors since 2013.
#pragma once

#include <immintrin.h>

namespace longstride {
constexpr int kLanes = 8;
constexpr int kFloatTileRows = 3;  // 12 sums, 3 inputs and a weight fill the 16 registers
}  // namespace longstride

#include "simd/vector.h"

namespace longstride {
namespace {

LS_INLINE Floats splat(float x) { return _mm256_set1_ps(x); }
LS_INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
LS_INLINE Floats load_halves(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
LS_INLINE void store_halves(void* to, Floats x) { store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
LS_INLINE void store_bytes(uint8_t* to, const Ints (&x)[kPanelVectors]) {
  const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(__m256i(x[0]), __m256i(x[1])),
                                            _mm256_packs_epi32(__m256i(x[2]), __m256i(x[3])));
  store(to, _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
}
LS_INLINE bool any(Ints mask) { return _mm256_movemask_ps(Floats(mask)) != 0; }
LS_INLINE Words look_up(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

// Holds a value in a register here. Compilers otherwise regroup the integer sums, and spill.
template <class Vector>
LS_INLINE void pin(Vector& x) {
  asm volatile("" : "+x"(x));
}
// Zen's load unit does a float broadcast by itself, while an integer one takes a turn on a vector pipe.
LS_INLINE __m256i broadcast(const void* from) { return __m256i(_mm256_set1_ps(load<float>(from))); }
LS_INLINE Ints widen(__m256i pairs) { return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))); }

}  // namespace
}  // namespace longstride

#ifndef LONGSTRIDE_AVX_VNNI  // which has its own integer products
#include "simd/avx2_attention.h"
#include "simd/avx2_dots.h"
#endif
