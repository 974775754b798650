// The two thin products of a LoRA adapter: shrink a row to the adapter's rank, and expand it again.
#pragma once

#include "kernels.h"
#include "ops/math.h"
#include "ops/tile.h"

namespace longstride {
namespace {

static_assert(kShrinkInputs == kSumLanes);

constexpr int kShrinkTileRows = kFloatTileRows < 4 ? kFloatTileRows : 4;

// The same tree as in `ordered_sum`, four lanes at a time.
LS_INLINE float sum_lanes(const float* lanes) {
  using Quad = float __attribute__((vector_size(16)));
  const Quad sums =
      (load<Quad>(lanes) + load<Quad>(lanes + 8)) + (load<Quad>(lanes + 4) + load<Quad>(lanes + 12));
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// Input i goes to virtual lane i mod 16. Lanes do not meet until the end, so an instruction set with narrower
// vectors takes them in several sweeps.
void shrink(const Half* block, int columns, float factor, const float* x, size_t x_stride, int rows,
            float* out, size_t out_stride) {
  constexpr int kAhead = 2048;  // bytes. Blocks follow one another, so this runs on into the next
  for_tiles<kShrinkTileRows>(rows, [&](auto count, int first) LS_LAMBDA {
    constexpr int kRows = decltype(count)::value;
    alignas(kLine) float lanes[kRows][kShrinkRanks][kSumLanes];
    for (int lane = 0; lane < kSumLanes; lane += kLanes) {
      Floats sums[kRows][kShrinkRanks] = {};
      const auto step = [&](int i, int left) LS_LAMBDA {
        const Half* weights = block + size_t(i) * kShrinkRanks;
        __builtin_prefetch(reinterpret_cast<const uint8_t*>(weights) + kAhead);
        __builtin_prefetch(reinterpret_cast<const uint8_t*>(weights) + kAhead + kLine);
        Floats inputs[kRows];
        LS_UNROLL for (int r = 0; r < kRows; ++r) {
          inputs[r] = load_some(x + (first + r) * x_stride + i + lane, left);
        }
        LS_UNROLL for (int k = 0; k < kShrinkRanks; ++k) {
          const Floats numbers = load_halves(weights + k * kSumLanes + lane);
          LS_UNROLL for (int r = 0; r < kRows; ++r) sums[r][k] = fma(inputs[r], numbers, sums[r][k]);
        }
      };
      int i = 0;
      for (; i + kSumLanes <= columns; i += kSumLanes) step(i, kLanes);
      if (i < columns) step(i, columns - i - lane);
      LS_UNROLL for (int r = 0; r < kRows; ++r) {
        LS_UNROLL for (int k = 0; k < kShrinkRanks; ++k) store(lanes[r][k] + lane, sums[r][k]);
      }
    }
    for (int r = 0; r < kRows; ++r) {
      for (int k = 0; k < kShrinkRanks; ++k)
        out[(first + r) * out_stride + k] = sum_lanes(lanes[r][k]) * factor;
    }
  });
}

void expand(const Half* panel, int rank, const float* x, size_t x_stride, int rows, float* out,
            size_t out_stride) {
  // The next panel is fetched now, and arrives while the thread multiplies that panel's base weights.
  multiply_floats<HalfLine>({x, x_stride, panel, rank, out, out_stride, true, panel + rank * kPanel}, rows);
}

}  // namespace
}  // namespace longstride
