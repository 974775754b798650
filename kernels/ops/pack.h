// A checkpoint's rows to a packed panel, and one row back again. A lane is a channel throughout.
#pragma once

#include "kernels.h"
#include "ops/scaling.h"

namespace longstride {
namespace {

using Block = Floats[kGroup][kPanelVectors];  // [input][channel]

// Transposes one group of the source, with zeros past its edges.
LS_INLINE void read_block(const SourceRows& source, int column, Block& block) {
  const size_t size = source.dtype == Dtype::f32 ? 4 : 2;
  const size_t bytes = min(kGroup, source.columns - column) * size;
  uint32_t words[kGroup][kPanel];  // a word is one f32, or two 16-bit inputs
  for (int c = 0; c < kPanel; ++c) {
    uint8_t padded[kGroup * 4];
    const uint8_t* row = padded;
    if (c < source.rows) row = source.data + (size_t(c) * source.columns + column) * size;
    if (c >= source.rows || bytes < kGroup * size) {
      std::memset(padded, 0, sizeof padded);
      if (c < source.rows) std::memcpy(padded, row, bytes);
      row = padded;
    }
    __builtin_prefetch(row + 4 * kLine);  // 32 streams are more than the hardware follows
    LS_UNROLL for (int i = 0; i < kGroup / 2; ++i) words[i][c] = load<uint32_t>(row + i * 4);
    if (size == 4) {
      LS_UNROLL for (int i = kGroup / 2; i < kGroup; ++i) words[i][c] = load<uint32_t>(row + i * 4);
    }
  }
  if (source.dtype == Dtype::f32) {
    std::memcpy(block, words, sizeof block);
    return;
  }
  for (int i = 0; i < kGroup; i += 2) {
    for (int v = 0; v < kPanelVectors; ++v) {
      const Words pairs = load<Words>(&words[i / 2][v * kLanes]);
      if (source.dtype == Dtype::bf16) {
        block[i][v] = Floats(pairs << 16);
        block[i + 1][v] = Floats(pairs & 0xFFFF0000u);
      } else {
        Half halves[2][kLanes];
        for (int lane = 0; lane < kLanes; ++lane) {
          halves[0][lane] = Half(pairs[lane]);
          halves[1][lane] = Half(pairs[lane] >> 16);
        }
        block[i][v] = load_halves(halves[0]);
        block[i + 1][v] = load_halves(halves[1]);
      }
    }
  }
}

LS_INLINE bool in_range(const Block& block) {
  constexpr float kLargest = 65504.0f * 4;  // every scale tried below fits a half
  Ints outside{};
  for (const auto& input : block) {
    for (Floats x : input) outside |= ~(abs(x) <= kLargest);
  }
  return !any(outside);
}

LS_INLINE Floats inverse_or_zero(Floats x) { return abs(x) > 0x1p-100f ? 1.0f / x : Floats{}; }

// The nearest level, plus kRounder.
template <Format kFormat>
LS_INLINE Floats nearest_level(Floats x, Floats inverse_scale) {
  constexpr float kOffset = weight_offset(kFormat);
  return min(max(x * inverse_scale, splat(-kOffset)), splat(kOffset - 1)) + kRounder;
}

// q8 spans the largest magnitude. q4 puts it on the longer, negative side; tries clipping it more or less;
// and keeps the least-squares scale of the best try.
template <Format kFormat>
LS_INLINE Floats choose_scale(const Block& block, int v) {
  Floats high{}, low{};
  for (const auto& input : block) {
    high = max(input[v], high);
    low = min(input[v], low);
  }
  if constexpr (kFormat == Format::q8) return max(-low, high) / 127.0f;

  const Floats inverse_extreme = inverse_or_zero(high > -low ? high : low);
  Floats best_scale{}, best_gain{};
  constexpr float kExtremeLevels[] = {-7.0f, -7.6f, -8.0f, -8.4f, -8.9f};
  for (float extreme_level : kExtremeLevels) {
    Floats along{}, norm{};
    for (const auto& input : block) {
      const Floats level = nearest_level<kFormat>(input[v], inverse_extreme * extreme_level) - kRounder;
      along = fma(level, input[v], along);
      norm = fma(level, level, norm);
    }
    const Floats scale = along * inverse_or_zero(norm);
    const Ints better = scale * along > best_gain;
    best_gain = better ? scale * along : best_gain;
    best_scale = better ? scale : best_scale;
  }
  return best_scale;
}

template <Format kFormat>
LS_INLINE void pack_levels(const Block& block, uint8_t* group) {
  constexpr int kStepBytes = value_bytes(kFormat) / kSteps;
  for (int v = 0; v < kPanelVectors; ++v) {
    uint8_t* scales = group + value_bytes(kFormat) + v * kLanes * sizeof(Half);
    store_halves(scales, choose_scale<kFormat>(block, v));
    const Floats inverse = inverse_or_zero(load_halves(scales));
    for (int step = 0; step < kSteps; ++step) {
      Words bytes{};
      LS_UNROLL for (int i = 0; i < kStep; ++i) {
        const Words level = Words(nearest_level<kFormat>(block[step * kStep + i][v], inverse)) - kRounderBits;
        bytes |= (level + uint32_t(weight_offset(kFormat))) << (8 * i);
      }
      uint8_t* to = group + step * kStepBytes + v * kLanes * kStep % kStepBytes;
      const bool high_nibbles = v * kLanes * kStep >= kStepBytes;
      store(to, high_nibbles ? load<Words>(to) | bytes << 4 : bytes);
    }
  }
}

LS_INLINE void pack_bf16(const Block& block, uint8_t* group) {
  const auto rounded = [](Floats x) { return (Words(x) + 0x7FFFu + (Words(x) >> 16 & 1u)) >> 16; };
  for (int i = 0; i < kGroup; ++i) {
    for (int v = 0; v < kPanelVectors / 2; ++v) {
      store(group + i * kLine + v * kLanes * 4,
            rounded(block[i][v]) | rounded(block[i][v + kPanelVectors / 2]) << 16);
    }
  }
}

bool pack_panel(const SourceRows& source, Format format, uint8_t* group) {
  for (int column = 0; column < source.columns; column += kGroup, group += group_bytes(format)) {
    Block block;
    read_block(source, column, block);
    if (!in_range(block)) return false;
    with_format(format, [&]<Format kFormat>() {
      if constexpr (kFormat == Format::bf16) {
        pack_bf16(block, group);
      } else if constexpr (traits(kFormat).rounds) {
        static_assert(kFormat == Format::q8 || kFormat == Format::q4);
        pack_levels<kFormat>(block, group);
      }
    });
  }
  return true;
}

LS_INLINE void unpack_group(const uint8_t* panel, Layout layout, int group, int channel, float* weights) {
  const uint8_t* values = panel + layout.values_at(group);
  if (layout.format == Format::bf16) {
    for (int i = 0; i < kGroup; ++i) store(weights + i, code_at(layout.format, values, channel, i) << 16);
    return;
  }
  const int lane = channel % kLanes;
  for (int first = 0; first < kGroup; first += kGroup / 2) {  // no scale serves fewer than half a group
    const QuantParams params = read_params(layout, panel + layout.scaling_at(group),
                                           group % layout.span * kGroup + first, channel - lane);
    for (int i = first; i < first + kGroup / 2; ++i) {
      const uint32_t code = code_at(layout.format, values, channel, i);
      weights[i] = (float(code) - params.zero[lane]) * params.scale[lane] + params.minimum[lane];
    }
  }
}

void unpack_row(const uint8_t* panel, Layout layout, int channel, int columns, const int32_t* order,
                float* out) {
  for (int at = 0; at < columns; at += kGroup) {
    float weights[kGroup];
    unpack_group(panel, layout, at / kGroup, channel, weights);
    for (int i = 0; i < min(kGroup, columns - at); ++i) {
      if (const int to = order ? order[at + i] : at + i; to >= 0) out[to] = weights[i];
    }
  }
}

}  // namespace
}  // namespace longstride
