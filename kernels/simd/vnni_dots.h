// `Dots` for VNNI at either width. The header that includes this gives broadcast, add_dots and add_word_dots.
#pragma once

namespace longstride {
namespace {

struct Dots {
  static constexpr bool kNarrow = false;
  static constexpr bool kSigned = false;

  // 12 independent sums cover vpdpbusd's latency at two a cycle. Only AVX-512 has registers for 12 totals
  // too.
  static constexpr int tile_rows(Format) { return 6; }
  static constexpr int tile_vectors(int rows) { return rows <= 2 ? kPanelVectors : 2; }
  static constexpr bool kTotalsInRegisters = kLanes == 16;
  // Unpacking in each tile runs on pipes that the products leave idle, so it takes several tiles to repay.
  static constexpr int many_rows(Format) { return 25; }

  static LS_INLINE void hold(Words&) {}
  template <int kVectors>
  static LS_INLINE void add(Ints (&dots)[kVectors], const Words (&codes)[kVectors], const int8_t* values,
                            int step) {
    const Ints inputs = Ints(broadcast(values + step * kStep));
    LS_UNROLL for (int v = 0; v < kVectors; ++v) dots[v] = add_dots(dots[v], codes[v], inputs);
  }
  // Right only in the low 16 bits, which are all that `add_multiple` reads.
  static LS_INLINE Ints start(const int16_t* pair) { return Ints(broadcast(pair)); }
  static LS_INLINE Ints finish(Ints dots) { return dots; }
  static LS_INLINE Ints multiplier(Words bytes, int which) {
    return Ints(Words(Ints(bytes << (24 - 8 * which)) >> 8) >> 16);
  }
  static LS_INLINE Ints add_multiple(Ints sums, Ints dots, Ints multiplier) {
    return add_word_dots(sums, dots, multiplier);
  }
  static LS_INLINE Ints add_pair(Ints sums, Ints halves, const int16_t* pair) {
    return add_word_dots(sums, halves, Ints(broadcast(pair)));
  }
};

}  // namespace
}  // namespace longstride
