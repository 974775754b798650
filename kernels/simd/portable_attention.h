// The integer tiles of attention, in plain C++, which defines what the others must compute.
#pragma once

namespace longstride {
namespace {

constexpr int kAttentionTileRows = 1;

template <int kRows, bool kFirst>
LS_INLINE void add_key_products(const uint8_t* block, const QueryGroup* queries, TileSums<kRows>& sums) {
  for (int slot = 0; slot < kPageSlots; ++slot) {
    int32_t sum = queries->start;
    for (int d = 0; d < kGroup; ++d)
      sum += block[d / kStep * 128 + slot * kStep + d % kStep] * queries->values[d];
    sums[0][slot / kLanes][slot % kLanes] = sum + (kFirst ? 0 : sums[0][slot / kLanes][slot % kLanes]);
  }
}

template <int kRows>
LS_INLINE void value_products(const uint8_t* block, const uint8_t* weights, TileSums<kRows>& sums) {
  for (int d = 0; d < kPanel; ++d) {
    int32_t sum = 0;
    for (int slot = 0; slot < kPageSlots; ++slot) {
      sum += int8_t(block[slot / kStep * 128 + d * kStep + slot % kStep]) * weights[slot];
    }
    sums[0][d / kLanes][d % kLanes] = sum;
  }
}

}  // namespace
}  // namespace longstride
