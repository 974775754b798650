// `Dots` for AVX2.
#pragma once

namespace longstride {
namespace {

// Products add up in wrapping 16-bit lanes: the activations' types say why that is exact.
struct Dots {
  static constexpr bool kNarrow = true;
  static constexpr bool kSigned = false;

  // Eight vectors of sums. Codes that need unpacking go narrow and tall, to share that among more rows.
  static constexpr int tile_rows(Format format) { return format == Format::q8 ? 2 : 4; }
  static constexpr int tile_vectors(int rows) { return rows <= 2 ? 4 : 2; }
  static constexpr bool kTotalsInRegisters = false;
  // q5 costs the most to unpack, which is repaid as soon as two tiles share it.
  static constexpr int many_rows(Format format) { return format == Format::q5 ? 5 : 13; }

  static LS_INLINE void hold(Words& codes) { pin(codes); }
  // Products and then their additions, two at a time or more, suit Zen's schedulers: 6% faster than by turns.
  template <int kVectors>
  static LS_INLINE void add(Ints (&dots)[kVectors], const Words (&codes)[kVectors], const int8_t* values,
                            int step) {
    const __m256i inputs = broadcast(values + step * kStep);
    LS_UNROLL for (int first = 0; first < kVectors; first += 2) {
      __m256i products[2];
      LS_UNROLL for (int v = 0; v < 2; ++v) {
        products[v] = _mm256_maddubs_epi16(__m256i(codes[first + v]), inputs);
        pin(products[v]);
      }
      LS_UNROLL for (int v = 0; v < 2; ++v) {
        dots[first + v] = Ints(_mm256_add_epi16(__m256i(dots[first + v]), products[v]));
        pin(dots[first + v]);
      }
    }
  }
  static LS_INLINE Ints start(const int16_t* pair) { return Ints(broadcast(pair)); }
  static LS_INLINE Ints finish(Ints dots) { return widen(__m256i(dots)); }
  static LS_INLINE Ints multiplier(Words bytes, int which) {
    const Words places = Words{0, 4, 8, 12, 0, 4, 8, 12} + uint32_t(which);
    return Ints(_mm256_srai_epi16(_mm256_shuffle_epi8(__m256i(bytes), __m256i(places * 0x01010101u)), 8));
  }
  static LS_INLINE Ints add_multiple(Ints sums, Ints dots, Ints multiplier) {
    return sums + Ints(_mm256_madd_epi16(__m256i(dots), __m256i(multiplier)));
  }
  static LS_INLINE Ints add_pair(Ints sums, Ints halves, const int16_t* pair) {
    return add_multiple(sums, Ints(broadcast(pair)), halves);
  }
};

}  // namespace
}  // namespace longstride
