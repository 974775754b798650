// One panel of weights with a float scale for each group, times a block of rows.
//
// Rows are the inner loop: weights arrive from memory once and serve every row from L1. Prefetches
// therefore issue at an even pace whatever the row count, and arithmetic hides behind them.
#pragma once

#include "ops/codes.h"
#include "ops/scaling.h"

namespace longstride {
namespace {

// Tiles multiply levels by scales. What a scheme adds to every weight of a group is one more term, times the
// sum of the group's activations. The terms of this many groups follow their products.
constexpr int kOffsetGroups = 8;
constexpr int kOffsetTileRows = kLanes == 16 ? 4 : 2;  // at least eight sums in flight

// The groups of a panel in order, each with its scales as floats.
template <Format kFormat>
struct GroupReader {
  LS_INLINE const uint8_t* next(float* scales, float* offsets) {
    const uint8_t* group = at;
    if (layout.plain()) {
      LS_UNROLL for (int c = 0; c < kPanel; c += kLanes) {
        store(scales + c, load_halves(group + value_bytes(kFormat) + c * sizeof(Half)));
      }
      at += group_bytes(kFormat);
      return group;
    }
    // An imported format has one layout besides the plain one, so its kind is known here.
    constexpr bool kAnyKind = traits(kFormat).rounds;
    const Layout kind{kFormat, kAnyKind ? layout.scaling : traits(kFormat).by_group.last()};
    at += value_bytes(kFormat);
    if (within == 0) {
      scaling = at;
      at += kind.scaling_bytes();
    }
    LS_UNROLL for (int c = 0; c < kPanel; c += kLanes) {
      constexpr float kMiddle = weight_offset(kFormat);
      const QuantParams params = read_params(kind, scaling, kAnyKind ? 0 : within * kGroup, c);
      store(scales + c, params.scale);
      if (!kAnyKind && !kind.has_offsets()) continue;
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
  for_tiles<kOffsetTileRows>(rows, [&](auto count, int first) LS_LAMBDA {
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

// Adds some groups to the totals of kRows rows and kVectors vectors, from vector `first`. Their codes are
// stored as in kStored. Each group is one fused multiply-add, of its dot product with the two scales'
// product.
template <Format kFormat, Format kStored, int kRows, int kVectors>
LS_TILE void group_tile(const uint8_t* const* groups, const float* scales, int count, int first,
                        const Activations* x, int rows, float* totals) {
  constexpr bool kBytes = traits(kFormat).code_bits == 8;
  constexpr int kParts = kBytes && Dots::kNarrow ? 2 : 1;  // such codes fill 16 bits in half a group
  constexpr bool kLevels = kBytes && Dots::kSigned;        // codes lose their offset as they load
  const auto each = [&](auto visit) LS_LAMBDA {
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      LS_UNROLL for (int v = 0; v < kVectors; ++v) visit(r, v, tile_vector<kVectors>(v) * kLanes);
    }
  };
  totals += first * kLanes;
  scales += first * kLanes;
  Floats held[kRows][kVectors];
  if constexpr (Dots::kTotalsInRegisters) {
    each([&](int r, int v, int c) LS_LAMBDA { held[r][v] = load(totals + r * kPanel + c); });
  }
  LS_ROLLED for (int g = 0; g < count; ++g, x += rows, scales += kPanel) {
    Ints dots[kRows][kVectors], first_part[kRows][kVectors];
    LS_UNROLL for (int part = 0; part < kParts; ++part) {
      each([&](int r, int v, int) LS_LAMBDA {
        const Ints whole = kLevels || Dots::kNarrow ? Ints{} : Ints{} + x[r].start;
        dots[r][v] = kParts == 2 ? Dots::start(x[r].lane_starts[part]) : whole;
      });
      add_steps<kStored>(
          dots, groups[g] + first * kLanes * kStep, part * kSteps / kParts, kSteps / kParts,
          [&](int r) LS_LAMBDA { return x[r].values; }, kLevels ? 0x80808080u : 0);
      if (part + 1 == kParts) break;
      each([&](int r, int v, int) LS_LAMBDA {
        first_part[r][v] = Dots::finish(dots[r][v]);
        spill(first_part[r][v]);
      });
    }
    Floats row_scale{};
    Ints start{};
    each([&](int r, int v, int c) LS_LAMBDA {
      if (v == 0) row_scale = splat(x[r].scale), start = Ints(splat(load<float>(&x[r].start)));
      Ints sums = Dots::finish(dots[r][v]);
      if constexpr (Dots::kNarrow) sums += kParts == 2 ? first_part[r][v] : start;
      const Floats scale = load(scales + c) * row_scale;
      if constexpr (Dots::kTotalsInRegisters) {
        held[r][v] = fma(to_floats(sums), scale, held[r][v]);
      } else {
        store(totals + r * kPanel + c, fma(to_floats(sums), scale, load(totals + r * kPanel + c)));
      }
    });
  }
  if constexpr (Dots::kTotalsInRegisters) {
    each([&](int r, int v, int c) LS_LAMBDA { store(totals + r * kPanel + c, held[r][v]); });
  }
}

// Few rows take one group at a time, as it arrives. Many rows unpack nibbles once, into L1, and if a tile's
// totals can stay in registers, it takes kOffsetGroups at a time.
template <Format kFormat, bool kMany, bool kPlain>
__attribute__((noinline)) void multiply_groups(const uint8_t* panel, Layout layout, int groups,
                                               const Activations* x, int rows, float* totals,
                                               const uint8_t* next_panel) {
  constexpr int kEach = kMany && Dots::kTotalsInRegisters ? kOffsetGroups : 1;
  constexpr int kTileRows = Dots::tile_rows(kFormat);
  constexpr Format kStored = kMany ? Format::q8 : kFormat;
  if (kPlain) layout = kFormat;  // known here, the commonest layout costs no tests in the loop
  const int bytes = int(layout.values_at(groups) / groups);  // on average
  const int share = ceil_div(kEach * bytes / kRuns, ceil_div(rows, kTileRows));
  GroupReader<kFormat> reader{layout, panel};
  alignas(kLine) float scales[kEach][kPanel], offsets[kOffsetGroups][kPanel];
  alignas(kLine) uint8_t unpacked[kEach][kStored != kFormat ? kUnpackedBytes : 1];
  const auto window = [&](int, int length, Prefetcher ahead) LS_LAMBDA {
    for (int g = 0; g < length; g += kEach) {
      const int count = kEach > 1 ? min(kEach, length - g) : 1, waiting = g % kOffsetGroups;
      const uint8_t* values[kEach];
      for (int i = 0; i < count; ++i) {
        values[i] = reader.next(scales[i], offsets[waiting + i]);
        if constexpr (kStored != kFormat) {
          unpack_codes<kFormat>(values[i], unpacked[i]);
          values[i] = unpacked[i];
        }
      }
      // What was just stored stays in memory, which leaves the registers to the tiles.
      asm volatile("" : : "r"(scales), "r"(unpacked), "r"(totals) : "memory");
      // One row of q8 outruns its own prefetches. Waiting for earlier ones to arrive paces it, and is 5%
      // faster.
      if (kFormat == Format::q8 && !kMany && rows == 1 && g >= 2) {
        LS_UNROLL for (int r = 0; r < kRuns; ++r) {
          [[maybe_unused]] const uint8_t arrived =
              *static_cast<const volatile uint8_t*>(ahead.due + r * ahead.run - 2 * share);
        }
      }
      for_tiles<kTileRows>(rows, [&](auto tile_rows, int row) LS_LAMBDA {
        constexpr int kRows = decltype(tile_rows)::value, kVectors = Dots::tile_vectors(kRows);
        ahead.advance(share);
        LS_UNROLL for (int v = 0; v < kPanelVectors / 2; v += kVectors / 2) {
          group_tile<kFormat, kStored, kRows, kVectors>(values, scales[0], count, v, x + row, rows,
                                                        totals + row * kPanel);
          asm volatile("" ::: "memory");  // reloading the inputs is cheaper than spilling them
        }
      });
      x += count * rows;
      if (layout.has_offsets() && (waiting + count == kOffsetGroups || g + count == length)) {
        add_offsets(offsets[0], waiting + count, x - (waiting + count) * rows, rows, totals);
      }
    }
  };
  for_windows(panel, groups, bytes, next_panel, window);
}

void multiply_quantized(const uint8_t* panel, Layout layout, int columns, const Activations* x, int rows,
                        float* out, size_t out_stride, const uint8_t* next_panel) {
  alignas(kLine) float totals[kRowBlock * kPanel];
  std::memset(totals, 0, rows * kPanel * sizeof(float));
  with_format(layout.format, [&]<Format kFormat>() {
    if constexpr (!traits(kFormat).by_group.empty()) {
      constexpr bool kGains = kFormat != Format::q8 || Dots::kTotalsInRegisters;
      // Only our own formats are common enough to repay the build of a second copy for plain layouts.
      const auto few = layout.plain() ? multiply_groups<kFormat, false, traits(kFormat).rounds>
                                      : multiply_groups<kFormat, false, false>;
      (kGains && rows >= Dots::many_rows(kFormat) ? multiply_groups<kFormat, kGains, false> : few)(
          panel, layout, ceil_div(columns, kGroup), x, rows, totals, next_panel ? next_panel : panel);
    }
  });
  copy_totals(totals, rows, out, out_stride);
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
