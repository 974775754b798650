// One panel of weights times a block of rows.
//
// Rows are the inner loop: a group of weights arrives from memory once and serves every row from L1.
// Prefetches therefore issue at an even pace whatever the row count, and arithmetic hides behind them.
#pragma once

#include "ops/scaling.h"
#include "ops/tile.h"

namespace longstride {
namespace {

// While one window of weights is multiplied, the next is prefetched into L2 as several interleaved runs.
// Each run sets off a hardware prefetcher of its own, which is 15% faster than a single stream.
constexpr int kWindowGroups = 64;  // 70 KB in q8: two windows fit the smallest L2
constexpr int kRuns = 4;

// Tiles multiply levels by scales. What a scheme adds to every weight of a group is one more term, times the
// sum of the group's activations. The terms of this many groups follow their products.
constexpr int kOffsetGroups = 8;
constexpr int kOffsetTileRows = kLanes == 16 ? 4 : 2;  // at least eight sums in flight

// The groups of a panel in order, each with its scales as floats.
template <Format kFormat, bool kPlain>
struct GroupReader {
  LS_INLINE const uint8_t* next(float* scales, float* offsets) {
    const uint8_t* group = at;
    if constexpr (kPlain) {
      LS_UNROLL for (int c = 0; c < kPanel; c += kLanes) {
        store(scales + c, load_halves(group + value_bytes(kFormat) + c * sizeof(Half)));
      }
      at += group_bytes(kFormat);
      return group;
    }
    at += value_bytes(kFormat);
    if (within == 0) {
      scaling = at;
      at += layout.scaling_bytes();
    }
    LS_UNROLL for (int c = 0; c < kPanel; c += kLanes) {
      constexpr float kMiddle = weight_offset(kFormat);
      const QuantParams params = read_params({kFormat, layout.scaling}, scaling, within, c);
      store(scales + c, params.scale);
      // The weight at level 0, over the factor by which `Activations::start` exceeds the sum.
      store(offsets + c, fma(kMiddle - params.zero, params.scale, params.minimum) * (-1 / kMiddle));
    }
    within = within + 1 == layout.span ? 0 : within + 1;
    return group;
  }

  Layout layout;
  const uint8_t* at;
  const uint8_t* scaling = nullptr;
  int within = 0;
};

// `offsets` is [group][32].
__attribute__((noinline)) void add_offsets(const float* offsets, int groups, const Activations* x, int rows,
                                           float* totals) {
  for_tiles<kOffsetTileRows>(rows, [&](auto count, int first) __attribute__((always_inline)) {
    constexpr int kRows = decltype(count)::value;
    float* out = totals + first * kPanel;
    Floats sums[kRows][kPanelVectors];
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = load(out + r * kPanel + v * kLanes);
    }
    for (int g = 0; g < groups; ++g) {
      LS_UNROLL for (int r = 0; r < kRows; ++r) {
        const Activations& group = x[g * rows + first + r];
        const Floats sum = to_floats(Ints{} + group.start) * splat(group.scale);
        LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sums[r][v] = fma(sum, load(offsets + g * kPanel + v * kLanes), sums[r][v]);
        }
      }
    }
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) store(out + r * kPanel + v * kLanes, sums[r][v]);
    }
  });
}

// Each group prefetches `run_bytes` of each run.
template <Format kFormat, bool kPlain>
LS_INLINE void multiply_window(GroupReader<kFormat, kPlain>& reader, int groups, const uint8_t* ahead,
                               int run_bytes, const Activations* x, int rows, float* totals) {
  const ptrdiff_t run = ptrdiff_t{groups} * run_bytes;
  // Each tile issues a share, or a burst would fill the miss queue and stall the arithmetic behind it.
  const int share = round_up(ceil_div(run_bytes, ceil_div(rows, kTileRows<kFormat>)), kLine);
  alignas(kLine) float scales[kPanel], offsets[kOffsetGroups][kPanel];
  for (int g = 0; g < groups; ++g, ahead += run_bytes, x += rows) {
    const int waiting = g % kOffsetGroups;
    const uint8_t* group = reader.next(scales, offsets[waiting]);
    asm volatile("" : : "r"(scales), "r"(totals) : "memory");  // leaves the registers to the tiles
    // One row of q8 outruns its own prefetches. Waiting for earlier ones to arrive paces it, and is 5%
    // faster.
    if (kFormat == Format::q8 && rows == 1 && g >= 2) {
      LS_UNROLL for (int r = 0; r < kRuns; ++r) {
        [[maybe_unused]] const uint8_t arrived =
            *static_cast<const volatile uint8_t*>(ahead + r * run - 2 * run_bytes);
      }
    }
    int issued = 0;
    for_tiles<kTileRows<kFormat>>(rows, [&](auto count, int row) __attribute__((always_inline)) {
      for (const int stop = min(run_bytes, issued + share); issued < stop; issued += kLine) {
        LS_UNROLL for (int r = 0; r < kRuns; ++r) __builtin_prefetch(ahead + r * run + issued, 0, 2);
      }
      multiply_tile<kFormat, decltype(count)::value>(group, scales, x + row, totals + row * kPanel);
    });
    if (!kPlain && reader.layout.has_offsets() && (waiting + 1 == kOffsetGroups || g + 1 == groups)) {
      add_offsets(offsets[0], waiting + 1, x - waiting * rows, rows, totals);
    }
  }
}

template <Format kFormat, bool kPlain>
__attribute__((noinline)) void multiply_panel(const uint8_t* panel, Layout layout, int groups,
                                              const Activations* x, int rows, float* out, size_t out_stride,
                                              const uint8_t* next_panel) {
  alignas(kLine) float totals[kRowBlock * kPanel];
  std::memset(totals, 0, rows * kPanel * sizeof(float));
  const int bytes = kPlain ? group_bytes(kFormat) : int(layout.values_at(groups) / groups);  // on average
  const int window = round_up(ceil_div(groups, ceil_div(groups, kWindowGroups)), kPlain ? 1 : kOffsetGroups);
  GroupReader<kFormat, kPlain> reader{layout, panel};
  for (int g = 0; g < groups; g += window) {
    const uint8_t* ahead =
        g + window < groups ? panel + size_t(min(g + window, groups - window)) * bytes : next_panel;
    multiply_window(reader, min(window, groups - g), ahead, bytes / kRuns, x + size_t(g) * rows, rows,
                    totals);
  }
  for (int row = 0; row < rows; ++row) {
    std::memcpy(out + row * out_stride, totals + row * kPanel, kPanel * sizeof(float));
  }
}

void multiply_quantized(const uint8_t* panel, Layout layout, int columns, const Activations* x, int rows,
                        float* out, size_t out_stride, const uint8_t* next_panel) {
  with_format(layout.format, [&]<Format kFormat>() {
    if constexpr (traits(kFormat).integer) {
      (layout.plain() ? multiply_panel<kFormat, true>
                      : multiply_panel<kFormat, false>)(panel, layout, ceil_div(columns, kGroup), x, rows,
                                                        out, out_stride, next_panel ? next_panel : panel);
    }
  });
}

void multiply_bf16(const uint8_t* panel, int columns, const float* x, int rows, float* out,
                   size_t out_stride) {
  constexpr int kAhead = 4096;  // about twice what is in flight at one core's bandwidth
  for (int at = 0; at < columns; at += kGroup, x += rows * kGroup) {
    const uint8_t* lines = panel + size_t(at) * kLine;
    multiply_floats<Bf16Line>(
        {x, kGroup, lines, min(kGroup, columns - at), out, out_stride, at > 0, lines + kAhead}, rows);
  }
}

}  // namespace
}  // namespace longstride
