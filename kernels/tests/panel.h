// A packed panel, read and written as layout.h describes it.
#pragma once

#include "runtime/matrix.h"
#include "tests/harness.h"
#include "tests/reference_half.h"

namespace longstride::testing {

struct Panel {
  Panel(Format format, int columns, uint8_t fill = 0)
      : format(format), bytes(ceil_div(columns, kGroup) * group_bytes(format), fill) {}

  int level(int channel, int column) const {
    const int byte = bytes[level_at(channel, column)];
    return format == Format::q8 ? byte - 128 : (channel < 16 ? byte % 16 : byte / 16) - 8;
  }
  void set_level(int channel, int column, int level) {
    uint8_t& byte = bytes[level_at(channel, column)];
    if (format == Format::q8) {
      byte = uint8_t(level + 128);
    } else {
      byte = uint8_t(channel < 16 ? (byte & 0xF0) | (level + 8) : (byte & 0x0F) | (level + 8) << 4);
    }
  }

  float scale(int channel, int group) const { return from_half(half_at(scale_at(channel, group))); }
  void set_scale(int channel, int group, Half bits) {
    std::memcpy(&bytes[scale_at(channel, group)], &bits, 2);
  }

  float weight(int channel, int column) const {
    if (format != Format::bf16) return float(level(channel, column)) * scale(channel, column / kGroup);
    return std::bit_cast<float>(uint32_t{half_at(column * 64 + channel % 16 * 4 + channel / 16 * 2)} << 16);
  }

  Format format;
  std::vector<uint8_t> bytes;

 private:
  int level_at(int channel, int column) const {
    const int channels = format == Format::q8 ? 32 : 16, step = column % kGroup / kStep;
    return column / kGroup * group_bytes(format) + (step * channels + channel % channels) * kStep +
           column % kStep;
  }
  int scale_at(int channel, int group) const {
    return group * group_bytes(format) + value_bytes(format) + 2 * channel;
  }
  Half half_at(int at) const { return Half(bytes[at] | bytes[at + 1] << 8); }
};

inline SourceRows source_of(const std::vector<float>& weights, int columns) {
  return {reinterpret_cast<const uint8_t*>(weights.data()), Dtype::f32, int(weights.size()) / columns,
          columns};
}

// The first panel's products as [row][32], with each row prepared in two parts.
inline std::vector<float> matrix_products(const Matrix& matrix, const float* x, int rows) {
  std::vector<uint8_t> block(rows * matrix.prepared_bytes());
  for (int row = 0; row < rows; ++row, x += matrix.columns()) {
    matrix.prepare(x, block.data(), row, rows, 0, kSuperGroups);
    matrix.prepare(x, block.data(), row, rows, kSuperGroups);
  }
  std::vector<float> out(rows * kPanel, kUntouched);
  matrix.multiply(0, block.data(), rows, out.data(), kPanel);
  return out;
}

}  // namespace longstride::testing
