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

LS_INLINE Ints broadcast(const void* from) { return Ints(_mm512_set1_epi32(load<int32_t>(from))); }
LS_INLINE Ints add_dots(Ints sums, Words weights, Ints inputs) {
  sums = Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(weights), __m512i(inputs)));
#ifndef LONGSTRIDE_EMULATE_AVX512
  asm("" : "+v"(sums));  // or GCC moves the sums between registers in mid-tile
#endif
  return sums;
}

template <Format kFormat>
constexpr int kTileRows = 6;  // 12 independent sums cover vpdpbusd's latency at two a cycle

template <Format kFormat, int kRows>
LS_INLINE void multiply_tile(const uint8_t* group, const float* scales, const Activations* x, float* totals) {
  Ints sums[kRows][2];
  LS_UNROLL for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = broadcast(&x[r].start);
  LS_UNROLL for (int step = 0; step < kSteps; ++step) {
    Words weights[2];
    if constexpr (kFormat == Format::q8) {
      weights[0] = load<Words>(group + step * 128);
      weights[1] = load<Words>(group + step * 128 + 64);
    } else {
      static_assert(kFormat == Format::q4);
      const Words bytes = load<Words>(group + step * 64);
      weights[0] = bytes & 0x0F0F0F0Fu;
      weights[1] = (bytes >> 4) & 0x0F0F0F0Fu;
    }
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      const Ints inputs = broadcast(x[r].values + step * kStep);
      LS_UNROLL for (int v = 0; v < 2; ++v) sums[r][v] = add_dots(sums[r][v], weights[v], inputs);
    }
  }
  LS_UNROLL for (int r = 0; r < kRows; ++r) {
    const float scale = x[r].scale;
    LS_UNROLL for (int v = 0; v < 2; ++v) {
      add_scaled(totals + r * kPanel + v * 16, sums[r][v], scales + v * 16, scale);
    }
  }
}

}  // namespace
}  // namespace longstride

#include "simd/vnni_attention.h"
