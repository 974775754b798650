// Arm NEON with the dot-product extension: Apple silicon, Graviton 2 and later, Raspberry Pi 5.
#pragma once

#include <arm_neon.h>

#include "layout.h"

namespace longstride {
constexpr int kLanes = 4;
constexpr int kFloatTileRows = 3;  // 24 sums of the 32 registers

// GCC turns a 16-byte memcpy into moves through general registers, or the stack.
namespace {
LS_INLINE void store(void* to, float __attribute__((vector_size(16))) x) {
  vst1q_u8(static_cast<uint8_t*>(to), uint8x16_t(x));
}
}  // namespace
}  // namespace longstride

#include "simd/vector.h"

namespace longstride {
namespace {

// Holds a value in a register here. Compilers otherwise load a whole tile's operands early, and spill.
template <class Vector>
LS_INLINE Vector pinned(Vector x) {
  asm volatile("" : "+w"(x));
  return x;
}

LS_INLINE Floats splat(float x) { return Floats(vdupq_n_f32(x)); }
LS_INLINE Floats fma(Floats a, Floats b, Floats c) {
  return pinned(Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b))));
}
LS_INLINE Floats load_halves(const void* from) {
  return Floats(vcvt_f32_f16(vreinterpret_f16_u16(load<uint16x4_t>(from))));
}
LS_INLINE void store_halves(void* to, Floats x) {
  store(to, vreinterpret_u16_f16(vcvt_f16_f32(float32x4_t(x))));
}
LS_INLINE void store_bytes(uint8_t* to, const Ints (&x)[kPanelVectors]) {
  LS_UNROLL for (int v = 0; v < kPanelVectors; v += 4) {
    const uint16x8_t low = vuzp1q_u16(uint16x8_t(x[v]), uint16x8_t(x[v + 1]));
    const uint16x8_t high = vuzp1q_u16(uint16x8_t(x[v + 2]), uint16x8_t(x[v + 3]));
    vst1q_u8(to + v * kLanes, vuzp1q_u8(uint8x16_t(low), uint8x16_t(high)));
  }
}
LS_INLINE bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask)) != 0; }
LS_INLINE Words look_up(Words table, Words indices) {
  return Words(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(indices)));
}

struct Dots {
  static constexpr bool kNarrow = false;
  static constexpr bool kSigned = true;

  // 16 sums, 8 vectors of inputs and 4 of weights.
  static constexpr int tile_rows(Format) { return 4; }
  static constexpr int tile_vectors(int) { return 4; }
  static constexpr bool kTotalsInRegisters = false;
  static constexpr int many_rows(Format) { return 16; }

  static LS_INLINE void hold(Words&) {}
  template <int kVectors>
  static LS_INLINE void add(Ints (&dots)[kVectors], const Words (&codes)[kVectors], const int8_t* values,
                            int step) {
    const int8x16_t inputs = vld1q_s8(values + step / 4 * 16);  // four steps share one load
    LS_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int32x4_t sums = int32x4_t(dots[v]);
      const int8x16_t bytes = int8x16_t(codes[v]);
      dots[v] = pinned(Ints(step % 4 == 0   ? vdotq_laneq_s32(sums, bytes, inputs, 0)
                            : step % 4 == 1 ? vdotq_laneq_s32(sums, bytes, inputs, 1)
                            : step % 4 == 2 ? vdotq_laneq_s32(sums, bytes, inputs, 2)
                                            : vdotq_laneq_s32(sums, bytes, inputs, 3)));
    }
  }
  static LS_INLINE Ints start(const int16_t* pair) { return Ints{} + pair[0]; }
  static LS_INLINE Ints finish(Ints dots) { return dots; }
  static LS_INLINE Ints multiplier(Words bytes, int which) { return Ints(bytes << (24 - 8 * which)) >> 24; }
  static LS_INLINE Ints add_multiple(Ints sums, Ints dots, Ints multiplier) {
    return sums + dots * multiplier;
  }
  static LS_INLINE Ints add_pair(Ints sums, Ints halves, const int16_t* pair) {
    const int32x4_t low = vmlal_n_s16(int32x4_t(sums), vmovn_s32(int32x4_t(halves)), pair[0]);
    return Ints(vmlal_n_s16(low, vshrn_n_s32(int32x4_t(halves), 16), pair[1]));
  }
};

}  // namespace
}  // namespace longstride

#include "simd/neon_attention.h"
