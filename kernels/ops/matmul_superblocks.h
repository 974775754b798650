// One panel of a K-quant times a block of rows.
//
// A superblock's products, its inner scales and its minimums all add up in integers, which may take any
// order. Only its total is rounded to float.
#pragma once

#include "ops/codes.h"
#include "ops/scaling.h"

namespace longstride {
namespace {

template <Format kFormat>
constexpr Layout kSuperLayout = super_layout(kFormat);

// A superblock's scaling, ready for the tiles.
struct SuperScales {
  Ints multipliers[2 * kSuperGroups][kPanelVectors];  // for each of the format's `inner_scales`
  Ints minimums[kSuperGroups][kPanelVectors];         // in pairs, in the order of `SuperActivations::sums`
  Floats unit[kPanelVectors];
  Floats minimum_unit[kPanelVectors];
};

template <Format kFormat>
LS_INLINE void read_super_scales(const uint8_t* scaling, SuperScales& out) {
  LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    const ScalingFields fields{scaling, v * kLanes, kSuperLayout<kFormat>.halves()};
    out.unit[v] = fields.half(0);
    if constexpr (kSuperLayout<kFormat>.scaling == Scaling::two_level_signed) {
      LS_UNROLL for (int i = 0; i < 16; ++i) out.multipliers[i][v] =
          Dots::multiplier(fields.word(i / 4), i % 4);
    } else {
      out.minimum_unit[v] = fields.half(1);
      constexpr bool kNibbles = kSuperLayout<kFormat>.scaling == Scaling::two_level_nibbles;
      constexpr int kFours = inner_scales(kFormat) / 4;
      LS_UNROLL for (int four = 0; four < kFours; ++four) {
        const Words a = kNibbles ? fields.nibbles(0, four) : fields.six_bits(0, four);
        const Words b = kNibbles ? fields.nibbles(1, four) : fields.six_bits(1, four);
        LS_UNROLL for (int i = 0; i < 4; ++i) out.multipliers[4 * four + i][v] = Dots::multiplier(a, i);
        LS_UNROLL for (int i = 0; i < 2; ++i) out.minimums[2 * four + i][v] = Ints(b >> 8 * i & 0x00FF00FFu);
      }
    }
  }
}

// Adds one superblock to the totals of kRows rows and kVectors vectors, from vector `first`. The codes are
// stored as in kStored. It calls `each_group` before each group.
template <Format kFormat, Format kStored, int kRows, int kVectors, class EachGroup>
LS_TILE void superblock_tile(const uint8_t* values, const SuperScales& scales, int first,
                             const SuperActivations* x, float* totals, EachGroup each_group) {
  // Other formats have a scale for each half of a group, or codes that fill 16 bits in that many inputs.
  constexpr int kParts = kFormat == Format::q4 ? 1 : 2;
  constexpr int kScales = inner_scales(kFormat);
  constexpr bool kMinimums = kSuperLayout<kFormat>.has_offsets();  // or else the codes' offset is cancelled
  constexpr bool kSpills = !Dots::kTotalsInRegisters && kRows * kVectors > 4;
  Ints sums[kRows][kVectors];
  const auto each = [&](auto visit) LS_LAMBDA {
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      LS_UNROLL for (int v = 0; v < kVectors; ++v) visit(r, v, first + tile_vector<kVectors>(v));
    }
  };
  each([&](int r, int v, int) LS_LAMBDA { sums[r][v] = Ints{}; });
  values += first * kLanes * kStep;
  LS_ROLLED for (ptrdiff_t g = 0; g < kSuperGroups; ++g) {
    each_group();
    LS_UNROLL for (int part = 0; part < kParts; ++part) {
      Ints dots[kRows][kVectors];
      each([&](int r, int v, int)
               LS_LAMBDA { dots[r][v] = kMinimums ? Ints{} : Dots::start(x[r].starts[2 * g + part]); });
      add_steps<kStored>(dots, values, part * kSteps / kParts, kSteps / kParts,
                         [&](int r) LS_LAMBDA { return x[r].values + g * kGroup; });
      const Ints* multipliers = scales.multipliers[kScales == kSuperGroups ? g : 2 * g + part];
      each([&](int r, int v, int at) LS_LAMBDA {
        sums[r][v] = Dots::add_multiple(sums[r][v], dots[r][v], multipliers[at]);
        if constexpr (kSpills) spill(sums[r][v]);
      });
    }
    values +=
        value_bytes(kStored) + (kStored == kFormat && g == 0 ? kSuperLayout<kFormat>.scaling_bytes() : 0);
  }
  LS_UNROLL for (int r = 0; r < kRows; ++r) {
    Ints minimums[kVectors] = {};
    LS_UNROLL for (int i = 0; i < (kMinimums ? kScales / 2 : 0); ++i) {
      LS_UNROLL for (int v = 0; v < kVectors; ++v) {
        minimums[v] = Dots::add_pair(minimums[v], scales.minimums[i][first + tile_vector<kVectors>(v)],
                                     x[r].sums + 2 * i);
      }
    }
    const Floats scale = splat(x[r].scale);
    LS_UNROLL for (int v = 0; v < kVectors; ++v) {
      const int at = first + tile_vector<kVectors>(v);
      Floats sum = to_floats(sums[r][v]) * scales.unit[at];
      if (kMinimums) sum = fma(to_floats(minimums[v]), -scales.minimum_unit[at], sum);
      float* total = totals + r * kPanel + at * kLanes;
      store(total, fma(sum, scale, load(total)));
    }
  }
}

// Adds one superblock to the totals of every row. The prefetcher moves on by `share` for each tile if the
// codes are unpacked, and otherwise for each of a tile's groups.
template <Format kFormat, Format kStored>
LS_INLINE void superblock_tiles(const uint8_t* values, const SuperScales& scales, const SuperActivations* x,
                                int rows, float* totals, Prefetcher& ahead, int share) {
  constexpr int kGroupBytes = int(kSuperLayout<kFormat>.values_at(kSuperGroups)) / kSuperGroups;
  for_tiles<Dots::tile_rows(kFormat)>(rows, [&](auto tile_rows, int row) LS_LAMBDA {
    constexpr int kRows = decltype(tile_rows)::value, kVectors = Dots::tile_vectors(kRows);
    if (kStored != kFormat) ahead.advance(share);
    LS_ROLLED for (int v = 0; v < kPanelVectors / 2; v += kVectors / 2) {
      superblock_tile<kFormat, kStored, kRows, kVectors>(
          values, scales, v, x + row, totals + row * kPanel, [&]() LS_LAMBDA {
            constexpr int kPasses = kPanelVectors / kVectors;
            if (kStored == kFormat)
              ahead.advance_within<kGroupBytes / kRuns / kPasses>(ceil_div(share, kPasses));
          });
      asm volatile("" ::: "memory");  // reloading the inputs is cheaper than spilling them
    }
  });
}

// Tiles are slow to compile, and once it is unpacked q3 can share q6's.
template <Format kFormat>
__attribute__((noinline)) void unpacked_superblock_tiles(const uint8_t* values, const SuperScales& scales,
                                                         const SuperActivations* x, int rows, float* totals,
                                                         Prefetcher& prefetcher, int share) {
  Prefetcher ahead = prefetcher;  // a copy can stay in registers
  superblock_tiles<kFormat, Format::q8>(values, scales, x, rows, totals, ahead, share);
  prefetcher = ahead;
}

// Few rows read the packed codes in each tile. Many rows unpack them once, into 8 KB of L1.
template <Format kFormat, bool kMany>
__attribute__((noinline)) void multiply_superblocks(const uint8_t* panel, int groups,
                                                    const SuperActivations* x, int rows, float* totals,
                                                    const uint8_t* next_panel) {
  constexpr Layout kLayout = kSuperLayout<kFormat>;
  constexpr int kBytes = int(kLayout.values_at(kSuperGroups)), kTileRows = Dots::tile_rows(kFormat);
  const int tiles = ceil_div(rows, kTileRows);
  const int share = ceil_div(kBytes / kRuns, kMany ? tiles : tiles * kSuperGroups);
  SuperScales scales;
  alignas(kLine) uint8_t unpacked[kMany ? kSuperGroups * kUnpackedBytes : 1];
  const auto window = [&](int first, int count, Prefetcher ahead) LS_LAMBDA {
    const uint8_t* values = panel + size_t(first / kSuperGroups) * kBytes;
    for (; count > 0; count -= kSuperGroups, values += kBytes, x += rows) {
      read_super_scales<kFormat>(values + kLayout.scaling_at(0), scales);
      for (int g = 0; kMany && g < kSuperGroups; ++g) {
        unpack_codes<kFormat>(values + kLayout.values_at(g), unpacked + g * kUnpackedBytes);
      }
      // What was just stored stays in memory, which leaves the registers to the tiles.
      asm volatile("" : : "r"(&scales), "r"(unpacked) : "memory");
      if constexpr (kMany) {
        unpacked_superblock_tiles<kFormat == Format::q3 ? Format::q6 : kFormat>(unpacked, scales, x, rows,
                                                                                totals, ahead, share);
      } else {
        superblock_tiles<kFormat, kFormat>(values, scales, x, rows, totals, ahead, share);
      }
    }
  };
  for_windows(panel, groups, kBytes / kSuperGroups, next_panel, window);
}

void multiply_super(const uint8_t* panel, Format format, int columns, const SuperActivations* x, int rows,
                    float* out, size_t out_stride, const uint8_t* next_panel) {
  alignas(kLine) float totals[kRowBlock * kPanel];
  std::memset(totals, 0, rows * kPanel * sizeof(float));
  with_format(format, [&]<Format kFormat>() {
    if constexpr (!traits(kFormat).by_superblock.empty()) {
      // With AVX-512, unpacking in each tile is 3 to 10% faster than a buffer, even for a whole block of
      // rows.
      constexpr bool kGains = !Dots::kTotalsInRegisters;
      (rows < Dots::many_rows(kFormat)
           ? multiply_superblocks<kFormat, false>
           : multiply_superblocks<kFormat, kGains>)(panel, columns / kGroup, x, rows, totals,
                                                    next_panel ? next_panel : panel);
    }
  });
  copy_totals(totals, rows, out, out_stride);
}

}  // namespace
}  // namespace longstride
