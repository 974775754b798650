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

template <Format kFormat>
constexpr int kTileRows = 4;  // 16 sums, 8 vectors of inputs and 4 of weights

// Adds one step to a tile of 16 channels: 8 * half + {0..7} and 16 more. sdot wants signed bytes, so q8
// drops its offset here; nibbles are valid as they are.
template <Format kFormat, int kRows, int kLane>
LS_INLINE void add_step(const uint8_t* step, const int8x16_t* inputs, int32x4_t (*sums)[4]) {
  LS_UNROLL for (int v = 0; v < 4; ++v) {
    uint8x16_t weights;
    if constexpr (kFormat == Format::q8) {
      weights = veorq_u8(vld1q_u8(step + kLane * 128 + v / 2 * 64 + v % 2 * 16), vdupq_n_u8(128));
    } else {
      static_assert(kFormat == Format::q4);
      const uint8x16_t bytes = vld1q_u8(step + kLane * 64 + v % 2 * 16);
      weights = v < 2 ? vandq_u8(bytes, vdupq_n_u8(15)) : vshrq_n_u8(bytes, 4);
    }
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      sums[r][v] = pinned(vdotq_laneq_s32(sums[r][v], vreinterpretq_s8_u8(weights), inputs[r], kLane));
    }
  }
}

template <Format kFormat, int kRows>
LS_INLINE void multiply_tile(const uint8_t* group, const float* scales, const Activations* x, float* totals) {
  for (int half = 0; half < 2; ++half) {
    int32x4_t sums[kRows][4];
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      LS_UNROLL for (int v = 0; v < 4; ++v) sums[r][v] = vdupq_n_s32(kFormat == Format::q4 ? x[r].start : 0);
    }
    LS_UNROLL for (int part = 0; part < 2; ++part) {
      int8x16_t inputs[kRows];
      LS_UNROLL for (int r = 0; r < kRows; ++r) inputs[r] = vld1q_s8(x[r].values + part * 16);
      const uint8_t* steps = group + part * value_bytes(kFormat) / 2 + half * 32;
      add_step<kFormat, kRows, 0>(steps, inputs, sums);
      add_step<kFormat, kRows, 1>(steps, inputs, sums);
      add_step<kFormat, kRows, 2>(steps, inputs, sums);
      add_step<kFormat, kRows, 3>(steps, inputs, sums);
    }
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      const float scale = x[r].scale;
      LS_UNROLL for (int v = 0; v < 4; ++v) {
        const int channel = half * 8 + v / 2 * 16 + v % 2 * 4;
        add_scaled(totals + r * kPanel + channel, Ints(sums[r][v]), scales + channel, scale);
      }
    }
    asm volatile("" ::: "memory");  // reloading the inputs is cheaper than spilling them
  }
}

}  // namespace
}  // namespace longstride

#include "simd/neon_attention.h"
