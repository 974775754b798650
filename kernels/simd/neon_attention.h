// The integer tiles of attention, for NEON.
#pragma once

namespace longstride {
namespace {

constexpr int kAttentionTileRows = 3;  // 24 sums, 3 vectors of inputs and one of the block

// Adds one step of a block, with the top bit of each byte flipped: keys lose their offset, and values gain
// one, because both sides of a dot product must have the same sign.
template <bool kSigned, int kRows, int kLane>
LS_INLINE void add_block_step(const uint8_t* steps, const uint8x16_t* inputs, TileSums<kRows>& sums) {
  LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    const uint8x16_t bytes = veorq_u8(vld1q_u8(steps + kLane * 128 + v * 16), vdupq_n_u8(128));
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      sums[r][v] = pinned(kSigned ? Ints(vdotq_laneq_s32(int32x4_t(sums[r][v]), int8x16_t(bytes),
                                                         int8x16_t(inputs[r]), kLane))
                                  : Ints(vdotq_laneq_u32(uint32x4_t(sums[r][v]), bytes, inputs[r], kLane)));
    }
  }
}

template <bool kSigned, int kRows>
LS_INLINE void add_block(const uint8_t* block, const void* rows, size_t stride, TileSums<kRows>& sums) {
  LS_UNROLL for (int part = 0; part < 2; ++part) {
    uint8x16_t inputs[kRows];
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      inputs[r] = vld1q_u8(static_cast<const uint8_t*>(rows) + r * stride + part * 16);
    }
    const uint8_t* steps = block + part * kKvBlockBytes / 2;
    add_block_step<kSigned, kRows, 0>(steps, inputs, sums);
    add_block_step<kSigned, kRows, 1>(steps, inputs, sums);
    add_block_step<kSigned, kRows, 2>(steps, inputs, sums);
    add_block_step<kSigned, kRows, 3>(steps, inputs, sums);
  }
}

template <int kRows, bool kFirst>
LS_INLINE void add_key_products(const uint8_t* block, const QueryGroup* queries, TileSums<kRows>& sums) {
  LS_UNROLL for (int i = 0; i < (kFirst ? kRows * kPanelVectors : 0); ++i)
      sums[i / kPanelVectors][i % kPanelVectors] = Ints{};
  add_block<true, kRows>(block, queries, sizeof(QueryGroup), sums);
}

template <int kRows>
LS_INLINE void value_products(const uint8_t* block, const uint8_t* weights, TileSums<kRows>& sums) {
  LS_UNROLL for (int r = 0; r < kRows; ++r) {
    const uint8_t* row = weights + r * kPageSlots;
    const int32_t start = -128 * vaddvq_u16(vpadalq_u8(vpaddlq_u8(vld1q_u8(row)), vld1q_u8(row + 16)));
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = Ints(vdupq_n_s32(start));
  }
  add_block<false, kRows>(block, weights, kPageSlots, sums);
}

}  // namespace
}  // namespace longstride
