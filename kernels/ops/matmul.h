// One panel of weights times a block of rows.
//
// Rows are the inner loop: a group of weights arrives from memory once and serves every row from L1.
// Prefetches therefore issue at an even pace whatever the row count, and arithmetic hides behind them.
#pragma once

#include "ops/tile.h"

namespace longstride {
namespace {

// While one window of weights is multiplied, the next is prefetched into L2 as several interleaved runs.
// Each run sets off a hardware prefetcher of its own, which is 15% faster than a single stream.
constexpr int kWindowGroups = 64;  // 70 KB in q8: two windows fit the smallest L2
constexpr int kRuns = 4;

template <Format kFormat>
LS_INLINE void multiply_window(const uint8_t* group, int groups, const uint8_t* ahead, const Activations* x,
                               int rows, float* totals) {
  constexpr int kBytes = group_bytes(kFormat), kRunBytes = kBytes / kRuns;
  const ptrdiff_t run = ptrdiff_t{groups} * kRunBytes;
  // Each tile issues a share, or a burst would fill the miss queue and stall the arithmetic behind it.
  const int share = round_up(ceil_div(kRunBytes, ceil_div(rows, kTileRows<kFormat>)), kLine);
  alignas(kLine) float scales[kPanel];
  for (int g = 0; g < groups; ++g, group += kBytes, ahead += kRunBytes, x += rows) {
    LS_UNROLL for (int c = 0; c < kPanel; c += kLanes) {
      store(scales + c, load_halves(group + value_bytes(kFormat) + c * sizeof(Half)));
    }
    asm volatile("" : : "r"(scales), "r"(totals) : "memory");  // leaves the registers to the tiles
    // One row of q8 outruns its own prefetches. Waiting for earlier ones to arrive paces it, and is 5%
    // faster.
    if (kFormat == Format::q8 && rows == 1 && g >= 2) {
      LS_UNROLL for (int r = 0; r < kRuns; ++r) {
        [[maybe_unused]] const uint8_t arrived =
            *static_cast<const volatile uint8_t*>(ahead + r * run - 2 * kRunBytes);
      }
    }
    int issued = 0;
    for_tiles<kTileRows<kFormat>>(rows, [&](auto count, int row) __attribute__((always_inline)) {
      for (const int stop = min(kRunBytes, issued + share); issued < stop; issued += kLine) {
        LS_UNROLL for (int r = 0; r < kRuns; ++r) __builtin_prefetch(ahead + r * run + issued, 0, 2);
      }
      multiply_tile<kFormat, decltype(count)::value>(group, scales, x + row, totals + row * kPanel);
    });
  }
}

template <Format kFormat>
void multiply_panel(const uint8_t* panel, int groups, const Activations* x, int rows, float* out,
                    size_t out_stride, const uint8_t* next_panel) {
  alignas(kLine) float totals[kRowBlock * kPanel];
  std::memset(totals, 0, rows * kPanel * sizeof(float));
  const int window = ceil_div(groups, ceil_div(groups, kWindowGroups));
  for (int g = 0; g < groups; g += window) {
    const uint8_t* start = panel + size_t(g) * group_bytes(kFormat);
    const uint8_t* ahead = g + window < groups
                               ? panel + size_t(min(g + window, groups - window)) * group_bytes(kFormat)
                               : next_panel;
    multiply_window<kFormat>(start, min(window, groups - g), ahead, x + size_t(g) * rows, rows, totals);
  }
  for (int row = 0; row < rows; ++row) {
    std::memcpy(out + row * out_stride, totals + row * kPanel, kPanel * sizeof(float));
  }
}

void multiply_quantized(const uint8_t* panel, Format format, int columns, const Activations* x, int rows,
                        float* out, size_t out_stride, const uint8_t* next_panel) {
  const auto multiply = format == Format::q8 ? multiply_panel<Format::q8> : multiply_panel<Format::q4>;
  multiply(panel, ceil_div(columns, kGroup), x, rows, out, out_stride, next_panel ? next_panel : panel);
}

void multiply_bf16(const uint8_t* panel, int columns, const float* x, size_t x_stride, int rows, float* out,
                   size_t out_stride) {
  constexpr int kAhead = 4096;  // about twice what is in flight at one core's bandwidth
  for (int at = 0; at < columns; at += kGroup) {
    const uint8_t* lines = panel + size_t(at) * kLine;
    multiply_floats<Bf16Line>(
        {x + at, x_stride, lines, min(kGroup, columns - at), out, out_stride, at > 0, lines + kAhead}, rows);
  }
}

}  // namespace
}  // namespace longstride
