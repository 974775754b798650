// The integer tiles of attention, for either width of VNNI.
#pragma once

namespace longstride {
namespace {

// Half of the registers hold sums, and a block of queries is a whole number of tiles.
constexpr int kAttentionTileRows = kLanes / kPanelVectors;

template <int kRows, bool kFirst>
LS_INLINE void add_key_products(const uint8_t* block, const QueryGroup* queries, TileSums<kRows>& sums) {
  LS_UNROLL for (int r = 0; r < kRows; ++r) {
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      sums[r][v] = (kFirst ? Ints{} : sums[r][v]) + Ints(broadcast(&queries[r].start));
    }
  }
  LS_UNROLL for (int step = 0; step < kSteps; ++step) {
    Words keys[kPanelVectors];
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) keys[v] =
        load<Words>(block + step * 128 + v * sizeof(Words));
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      const Ints inputs = Ints(broadcast(queries[r].values + step * kStep));
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = add_dots(sums[r][v], keys[v], inputs);
    }
  }
}

template <int kRows>
LS_INLINE void value_products(const uint8_t* block, const uint8_t* weights, TileSums<kRows>& sums) {
  LS_UNROLL for (int step = 0; step < kSteps; ++step) {
    Ints values[kPanelVectors];
    LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) values[v] =
        load<Ints>(block + step * 128 + v * sizeof(Ints));
    LS_UNROLL for (int r = 0; r < kRows; ++r) {
      const Words inputs = Words(broadcast(weights + r * kPageSlots + step * kStep));
      LS_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        sums[r][v] = add_dots(step ? sums[r][v] : Ints{}, inputs, values[v]);
      }
    }
  }
}

}  // namespace
}  // namespace longstride
