// The vector types that ops are written in. An instruction set's header gives kLanes, includes this
// file, and defines the few operations declared here that C++ operators cannot express.
#pragma once

#include <cstring>

#include "layout.h"

namespace longstride {
namespace {

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));

constexpr int kPanelVectors = kPanel / kLanes;
constexpr float kInfinity = __builtin_inff();

LS_INLINE Floats splat(float x);
LS_INLINE Floats fma(Floats a, Floats b, Floats c);  // a * b + c, rounded once
LS_INLINE Floats load_halves(const void* from);
LS_INLINE void store_halves(void* to, Floats x);                          // rounds to nearest even
LS_INLINE void store_bytes(uint8_t* to, const Ints (&x)[kPanelVectors]);  // each is from 0 to 255
LS_INLINE bool any(Ints mask);
// Each byte of `indices`, which is below 16, picks a byte of `table`, which repeats every 16 bytes.
LS_INLINE Words look_up(Words table, Words indices);

template <class T = Floats>
LS_INLINE T load(const void* from) {
  T x;
  std::memcpy(&x, from, sizeof x);
  return x;
}
template <class T>
LS_INLINE void store(void* to, T x) {
  std::memcpy(to, &x, sizeof x);
}

// The first `count` lanes, for any count; the rest are `fill`.
LS_INLINE Floats load_some(const float* from, int count, float fill = 0) {
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
  Floats x = splat(fill);
  for (int i = 0; i < count; ++i) x[i] = from[i];
  return x;
}
LS_INLINE void store_some(float* to, int count, Floats x) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, x);
  for (int i = 0; i < count; ++i) to[i] = x[i];
}

// Both give `b` if either is NaN, on every instruction set.
template <class T>
LS_INLINE T max(T a, T b) {
  return a > b ? a : b;
}
template <class T>
LS_INLINE T min(T a, T b) {
  return a < b ? a : b;
}

LS_INLINE Floats abs(Floats x) { return Floats(Ints(x) & 0x7FFFFFFF); }
LS_INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

// Adding this leaves a float below 2^22 rounded to nearest even, as an integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr uint32_t kRounderBits = 0x4B400000;

LS_INLINE Ints lane_numbers() {
  Ints numbers{};
  LS_UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

// Each instruction set also gives `Dots`, the byte dot products from which matrix tiles are built.
// portable.h says what its members must do.

// The sums of an attention tile: 32 outputs for each of its queries.
template <int kRows>
using TileSums = Ints[kRows][kPanelVectors];

// Each instruction set also gives kAttentionTileRows, and these two. The blocks are a q8 page's.
// Adds the products of one block of keys with queries[row]. If kFirst, it sets `sums` instead.
template <int kRows, bool kFirst>
LS_INLINE void add_key_products(const uint8_t* block, const QueryGroup* queries, TileSums<kRows>& sums);
// Sets `sums` to the products of one block of values with the bytes weights[row][32].
template <int kRows>
LS_INLINE void value_products(const uint8_t* block, const uint8_t* weights, TileSums<kRows>& sums);

}  // namespace
}  // namespace longstride
