// One panel of weights times a block of rows.
//
// Rows are the inner loop: a group of weights arrives from memory once and serves every row from L1.
// Prefetches therefore issue at an even pace whatever the row count, and arithmetic hides behind them.
#pragma once

#include "ops/tile.h"

namespace longstride {
namespace {

constexpr int kPrefetchBytes = 3072;  // about twice what is in flight at one core's bandwidth

template <Format kFormat>
void multiply_panel(const uint8_t* group, int groups, const Activations* x, int rows, float* out,
                    size_t out_stride) {
  constexpr int kBytes = group_bytes(kFormat);
  alignas(kLine) float totals[kRowBlock * kPanel];
  alignas(kLine) float scales[kPanel];
  std::memset(totals, 0, rows * kPanel * sizeof(float));
  for (int g = 0; g < groups; ++g, group += kBytes, x += rows) {
    LS_UNROLL for (int at = 0; at < kBytes; at += kLine) { __builtin_prefetch(group + kPrefetchBytes + at); }
    LS_UNROLL for (int c = 0; c < kPanel; c += kLanes) {
      store(scales + c, load_halves(group + value_bytes(kFormat) + c * sizeof(Half)));
    }
    asm volatile("" : : "r"(scales), "r"(totals) : "memory");  // leaves the registers to the tiles
    for_tiles<kTileRows<kFormat>>(rows, [&](auto count, int row) __attribute__((always_inline)) {
      multiply_tile<kFormat, decltype(count)::value>(group, scales, x + row, totals + row * kPanel);
    });
  }
  for (int row = 0; row < rows; ++row) {
    std::memcpy(out + row * out_stride, totals + row * kPanel, kPanel * sizeof(float));
  }
}

void multiply_quantized(const uint8_t* panel, Format format, int columns, const Activations* x, int rows,
                        float* out, size_t out_stride) {
  const auto multiply = format == Format::q8 ? multiply_panel<Format::q8> : multiply_panel<Format::q4>;
  multiply(panel, ceil_div(columns, kGroup), x, rows, out, out_stride);
}

void multiply_bf16(const uint8_t* panel, int columns, const float* x, size_t x_stride, int rows, float* out,
                   size_t out_stride) {
  for (int at = 0; at < columns; at += kGroup) {
    const uint8_t* lines = panel + size_t(at) * kLine;
    multiply_floats<Bf16Line>(
        {x + at, x_stride, lines, min(kGroup, columns - at), out, out_stride, at > 0, lines + kPrefetchBytes},
        rows);
  }
}

}  // namespace
}  // namespace longstride
