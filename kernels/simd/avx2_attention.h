// The integer tiles of attention, for AVX2.
#pragma once

namespace longstride {
namespace {

constexpr int kAttentionTileRows = 2;  // 8 sums, 4 vectors of the block and the inputs

// Adds a block's products to wrapping 16-bit lanes: `QueryGroup` says why that is exact. The unsigned side is
// the block if it holds keys, and otherwise the rows.
template <bool kKeys, int kRows>
LS_INLINE void add_pairs(const uint8_t* block, const void* rows, size_t stride, __m256i (&pairs)[kRows][4]) {
  LS_UNROLL for (int step = 0; step < kSteps; ++step) {
    __m256i inputs[kRows];
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      inputs[r] = broadcast(static_cast<const uint8_t*>(rows) + r * stride + step * kStep);
    }
    // Four products and then their four additions suit Zen's schedulers best.
    LS_UNROLL for (int first = 0; first < 4; first += 2) {
      __m256i products[2][kRows];
      LS_UNROLL for (int v = 0; v < 2; ++v) {
        __m256i bytes = load<__m256i>(block + step * 128 + (first + v) * 32);
        pin(bytes);
        LS_UNROLL for (int r = 0; r < kRows; ++r) {
          products[v][r] =
              kKeys ? _mm256_maddubs_epi16(bytes, inputs[r]) : _mm256_maddubs_epi16(inputs[r], bytes);
          pin(products[v][r]);
        }
      }
      LS_UNROLL for (int v = 0; v < 2; ++v) {
        LS_UNROLL for (int r = 0; r < kRows; ++r) {
          __m256i& sum = pairs[r][first + v];
          sum = kKeys || step ? _mm256_add_epi16(sum, products[v][r]) : products[v][r];
          pin(sum);
        }
      }
    }
  }
}

template <int kRows, bool kFirst>
LS_INLINE void add_key_products(const uint8_t* block, const QueryGroup* queries, TileSums<kRows>& sums) {
  __m256i pairs[kRows][4];
  LS_UNROLL for (int r = 0; r < kRows; ++r) {
    LS_UNROLL for (int v = 0; v < 4; ++v) pairs[r][v] = broadcast(queries[r].lane_starts);
  }
  add_pairs<true>(block, queries, sizeof(QueryGroup), pairs);
  LS_UNROLL for (int r = 0; r < kRows; ++r) {
    LS_UNROLL for (int v = 0; v < 4; ++v) {
      sums[r][v] = kFirst ? widen(pairs[r][v]) : sums[r][v] + widen(pairs[r][v]);
    }
  }
}

template <int kRows>
LS_INLINE void value_products(const uint8_t* block, const uint8_t* weights, TileSums<kRows>& sums) {
  __m256i pairs[kRows][4];
  add_pairs<false>(block, weights, kPageSlots, pairs);
  LS_UNROLL for (int r = 0; r < kRows; ++r) {
    LS_UNROLL for (int v = 0; v < 4; ++v) sums[r][v] = widen(pairs[r][v]);
  }
}

}  // namespace
}  // namespace longstride
