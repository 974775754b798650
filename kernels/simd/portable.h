// Plain C++ for any little-endian processor. Slow, and the definition of what the others must compute.
#pragma once

namespace longstride {
constexpr int kLanes = 4;
constexpr int kFloatTileRows = 2;
}  // namespace longstride

#include "simd/vector.h"

namespace longstride {
namespace {

LS_INLINE Floats splat(float x) { return Floats{x, x, x, x}; }
LS_INLINE Floats fma(Floats a, Floats b, Floats c) {
  for (int i = 0; i < kLanes; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}
LS_INLINE void store_bytes(uint8_t* to, const Ints (&x)[kPanelVectors]) {
  for (int i = 0; i < kPanel; ++i) to[i] = uint8_t(x[i / kLanes][i % kLanes]);
}
LS_INLINE bool any(Ints mask) { return (mask[0] | mask[1] | mask[2] | mask[3]) != 0; }
// Inlined into the unrolled tiles, this loop would be slow to compile.
__attribute__((noinline)) Words pick_bytes(Words table, Words indices) {
  uint8_t from[16], bytes[16];
  store(from, table);
  store(bytes, indices);
  for (uint8_t& byte : bytes) byte = from[byte];
  return load<Words>(bytes);
}
LS_INLINE Words look_up(Words table, Words indices) { return pick_bytes(table, indices); }

// Moved to a float's bit positions, a half is 2^112 too small, subnormal or not.
LS_INLINE Floats load_halves(const void* from) {
  Words bits{};
  for (int i = 0; i < kLanes; ++i) bits[i] = load<Half>(static_cast<const uint8_t*>(from) + 2 * i);
  const Words magnitude = (bits & 0x7FFFu) << 13;
  const Words finite = Words(Floats(magnitude) * 0x1p112f);
  return Floats((magnitude >= 0x0F800000u ? magnitude | 0x7F800000u : finite) | (bits & 0x8000u) << 16);
}

LS_INLINE void store_halves(void* to, Floats x) {
  const Words magnitude = Words(abs(x));
  const Words normal = (magnitude - (112u << 23) + 0xFFFu + ((magnitude >> 13) & 1u)) >> 13;
  const Words subnormal = Words(abs(x) + 0.5f) - Words(splat(0.5f));  // floats near 0.5 are 2^-24 apart
  const Words too_large = magnitude > 0x7F800000u ? Words{} + 0x7E00u : Words{} + 0x7C00u;
  const Words bits = abs(x) < 0x1p-14f ? subnormal : abs(x) < 0x1p16f ? normal : too_large;
  for (int i = 0; i < kLanes; ++i) {
    store(static_cast<uint8_t*>(to) + 2 * i, Half(bits[i] | (Words(x)[i] >> 16 & 0x8000u)));
  }
}

// Dot products of codes with int8 activations, with one channel in each lane.
struct Dots {
  static constexpr bool kNarrow = false;  // whether a lane is two wrapping 16-bit sums, of even and odd pairs
  static constexpr bool kSigned = false;  // whether codes are read as signed bytes

  // The shape of a tile, and whether its running totals fit in the registers beside its dot products.
  static constexpr int tile_rows(Format) { return 1; }
  static constexpr int tile_vectors(int /* rows */) { return kPanelVectors; }
  static constexpr bool kTotalsInRegisters = false;
  // From this many rows, it pays to unpack weights into bytes once, for all the tiles.
  static constexpr int many_rows(Format) { return 4; }

  // Keeps codes in a register, where the compiler would load them again for each row.
  static LS_INLINE void hold(Words&) {}
  // Adds the products of each lane's four codes with step `step` of `values`.
  template <int kVectors>
  static LS_INLINE void add(Ints (&dots)[kVectors], const Words (&codes)[kVectors], const int8_t* values,
                            int step) {
    using Shorts = int16_t __attribute__((vector_size(kLanes * 4)));  // every processor multiplies these
    const Words inputs = Words{} + load<uint32_t>(values + step * kStep);
    const Shorts even = Shorts(inputs << 8) >> 8, odd = Shorts(inputs) >> 8;
    for (int v = 0; v < kVectors; ++v) {
      const Words a = Words(Shorts(codes[v] & 0x00FF00FFu) * even),
                  b = Words(Shorts(codes[v] >> 8 & 0x00FF00FFu) * odd);
      dots[v] += (Ints(a << 16) >> 16) + (Ints(a) >> 16) + (Ints(b << 16) >> 16) + (Ints(b) >> 16);
    }
  }
  // Dot products that start from the sum of `pair`. Unless they are narrow, pair[1] must be 0.
  static LS_INLINE Ints start(const int16_t* pair) { return Ints{} + pair[0]; }
  // The dot products as 32-bit numbers.
  static LS_INLINE Ints finish(Ints dots) { return dots; }
  // One signed byte of each word, in the form that `add_multiple` takes.
  static LS_INLINE Ints multiplier(Words bytes, int which) { return Ints(bytes << (24 - 8 * which)) >> 24; }
  // sums + finish(dots) * multiplier, for dot products that fit an int16.
  static LS_INLINE Ints add_multiple(Ints sums, Ints dots, Ints multiplier) {
    return sums + dots * multiplier;
  }
  // Adds the dot product of each lane's two 16-bit halves, which are below 2^15, with `pair`.
  static LS_INLINE Ints add_pair(Ints sums, Ints halves, const int16_t* pair) {
    return sums + (halves & 0xFFFF) * pair[0] + (halves >> 16) * pair[1];
  }
};

}  // namespace
}  // namespace longstride

#include "simd/portable_attention.h"
