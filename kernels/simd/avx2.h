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

// Holds a value in a register here. Compilers otherwise regroup the integer sums, and spill.
LS_INLINE void pin(__m256i& x) { asm volatile("" : "+x"(x)); }
LS_INLINE __m256i broadcast(const void* from) { return _mm256_set1_epi32(load<int32_t>(from)); }
LS_INLINE Ints widen(__m256i pairs) { return Ints(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))); }

// Products add up in wrapping 16-bit lanes for half a group: `Activations` says why that is exact.
template <int kRows>
LS_INLINE void multiply_q8(const uint8_t* group, const float* scales, const Activations* x, float* totals) {
  Ints first_half[kRows][4];
  LS_UNROLL for (int half = 0; half < 2; ++half) {
    __m256i sums[kRows][4];
    LS_UNROLL for (int i = 0; i < kSteps / 2; ++i) {
      const int step = half * kSteps / 2 + i;
      __m256i weights[4];
      LS_UNROLL for (int v = 0; v < 4; ++v) {
        weights[v] = load<__m256i>(group + step * 128 + v * 32);
        pin(weights[v]);
      }
      LS_UNROLL for (int r = 0; r < kRows; ++r) {
        const __m256i inputs = broadcast(x[r].values + step * kStep);
        const __m256i start = broadcast(x[r].lane_starts[half]);
        LS_UNROLL for (int v = 0; v < 4; ++v) {
          sums[r][v] = _mm256_add_epi16(i ? sums[r][v] : start, _mm256_maddubs_epi16(weights[v], inputs));
          pin(sums[r][v]);
        }
      }
    }
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      const float scale = x[r].scale;
      LS_UNROLL for (int v = 0; v < 4; ++v) {
        if (half == 0) {
          first_half[r][v] = widen(sums[r][v]);
          asm volatile("" : "+m"(first_half[r][v]));
        } else {
          add_scaled(totals + r * kPanel + v * 8, first_half[r][v] + widen(sums[r][v]), scales + v * 8,
                     scale);
        }
      }
    }
  }
}

// Nibbles leave room to add a whole group in 16 bits. Each 32 bytes feed channels 8v.. and 16 + 8v..
template <int kRows>
LS_INLINE void multiply_q4(const uint8_t* group, const float* scales, const Activations* x, float* totals) {
  const __m256i nibble = _mm256_set1_epi8(15);
  LS_UNROLL for (int v = 0; v < 2; ++v) {
    __m256i sums[kRows][2];
    LS_UNROLL for (int step = 0; step < kSteps; ++step) {
      __m256i bytes = load<__m256i>(group + step * 64 + v * 32);
      pin(bytes);
      const __m256i weights[2] = {bytes & nibble, _mm256_srli_epi16(bytes, 4) & nibble};
      LS_UNROLL for (int r = 0; r < kRows; ++r) {
        const __m256i inputs = broadcast(x[r].values + step * kStep);
        LS_UNROLL for (int n = 0; n < 2; ++n) {
          const __m256i products = _mm256_maddubs_epi16(weights[n], inputs);
          sums[r][n] = step ? _mm256_add_epi16(sums[r][n], products) : products;
          pin(sums[r][n]);
        }
      }
    }
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      const Ints start = Ints(broadcast(&x[r].start));
      const float scale = x[r].scale;
      LS_UNROLL for (int n = 0; n < 2; ++n) {
        const int channel = v * 8 + n * 16;
        add_scaled(totals + r * kPanel + channel, widen(sums[r][n]) + start, scales + channel, scale);
      }
    }
    asm volatile("" ::: "memory");  // reloading the inputs is cheaper than spilling them
  }
}

// Eight vectors of sums either way. q4 goes narrow and tall, to share each unpacking among more rows.
template <Format kFormat>
constexpr int kTileRows = kFormat == Format::q8 ? 2 : 4;

template <Format kFormat, int kRows>
LS_INLINE void multiply_tile(const uint8_t* group, const float* scales, const Activations* x, float* totals) {
  if constexpr (kFormat == Format::q8) {
    multiply_q8<kRows>(group, scales, x, totals);
  } else {
    static_assert(kFormat == Format::q4);
    multiply_q4<kRows>(group, scales, x, totals);
  }
}

}  // namespace
}  // namespace longstride

#include "simd/avx2_attention.h"
