// Cutting rows into register tiles, and the float tile that attention and bf16 weights share.
#pragma once

#include "simd/vector.h"

namespace longstride {
namespace {

template <int kValue>
struct Count {
  static constexpr int value = kValue;
};

template <int kMax, class Tile>
LS_INLINE void last_tile(int row, int rows, Tile tile) {
  if constexpr (kMax > 0) {
    if (rows - row == kMax) return tile(Count<kMax>{}, row);
    last_tile<kMax - 1>(row, rows, tile);
  }
}

// Calls tile(Count<n>, first row) for tiles of kMax rows, then once for the remainder.
template <int kMax, class Tile>
LS_INLINE void for_tiles(int rows, Tile tile) {
  int row = 0;
  for (; row + kMax <= rows; row += kMax) {
    tile(Count<kMax>{}, row);
    asm volatile("" ::: "memory");  // or the compiler hoists a whole group of weights, onto the stack
  }
  last_tile<kMax - 1>(row, rows, tile);
}

// Each reads vector v of a line of 32 numbers.
struct FloatLine {
  static constexpr int kBytes = kPanel * sizeof(float);
  static LS_INLINE Floats vector(const uint8_t* line, int v) { return load(line + v * kLanes * 4); }
};
struct HalfLine {
  static constexpr int kBytes = kLine;
  static LS_INLINE Floats vector(const uint8_t* line, int v) { return load_halves(line + v * kLanes * 2); }
};
struct Bf16Line {
  static constexpr int kBytes = kLine;
  static LS_INLINE Floats vector(const uint8_t* line, int v) {
    const Words pairs = load<Words>(line + v % (kPanelVectors / 2) * kLanes * 4);
    return Floats(v < kPanelVectors / 2 ? pairs << 16 : pairs & 0xFFFF0000u);
  }
};

struct FloatProduct {
  const float* x;  // [row][term]
  size_t x_stride;
  const void* lines;  // [term][32]
  int terms;
  float* out;  // [row][32]
  size_t out_stride;
  bool continues;          // add to `out`, rather than start from zero
  const void* ahead;       // lines to prefetch, one a term
  size_t term_stride = 1;  // in `x`
};

// out += x * lines, one fused multiply-add per term, in order.
template <class Line>
LS_INLINE void multiply_floats(const FloatProduct& p, int rows) {
  for_tiles<kFloatTileRows>(rows, [&](auto count, int first) __attribute__((always_inline)) {
    constexpr int kRows = decltype(count)::value;
    const float* x = p.x + first * p.x_stride;
    float* out = p.out + first * p.out_stride;
    Floats sums[kRows][kPanelVectors];
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = p.continues ? load(out + r * p.out_stride + v * kLanes) : Floats{};
      }
    }
    for (ptrdiff_t term = 0; term < p.terms; ++term) {
      __builtin_prefetch(static_cast<const uint8_t*>(p.ahead) + term * kLine);
      Floats inputs[kRows];
      LS_UNROLL for (int r = 0; r < kRows; ++r) inputs[r] = splat(x[r * p.x_stride + term * p.term_stride]);
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        const Floats numbers = Line::vector(static_cast<const uint8_t*>(p.lines) + term * Line::kBytes, v);
        LS_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] = fma(inputs[r], numbers, sums[r][v]);
      }
    }
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v)
          store(out + r * p.out_stride + v * kLanes, sums[r][v]);
    }
  });
}

}  // namespace
}  // namespace longstride
