// Packing a checkpoint's rows into panels, and unpacking them.
#include "tests/harness.h"
#include "tests/inputs.h"
#include "tests/panel.h"

namespace longstride::testing {
namespace {

constexpr Dtype kDtypes[] = {Dtype::f32, Dtype::f16, Dtype::bf16};

// Rounds `weights` to `dtype` and returns their bytes, after one more that leaves them unaligned.
std::vector<uint8_t> encode(std::vector<float>& weights, Dtype dtype) {
  const size_t size = dtype == Dtype::f32 ? 4 : 2;
  std::vector<uint8_t> bytes(1 + weights.size() * size);
  for (size_t i = 0; i < weights.size(); ++i) {
    uint32_t bits = std::bit_cast<uint32_t>(weights[i]);
    if (dtype == Dtype::f16) weights[i] = from_half(Half(bits = to_half(weights[i])));
    if (dtype == Dtype::bf16) weights[i] = std::bit_cast<float>((bits >>= 16) << 16);
    std::memcpy(&bytes[1 + i * size], &bits, size);
  }
  return bytes;
}

float nearest_bf16(float x) {
  int exponent;
  const double fraction = std::frexp(x, &exponent);
  return float(std::ldexp(std::rint(fraction * 256), exponent - 8));
}

void check_weight(const Panel& panel, int channel, int column, float source) {
  const float packed = panel.weight(channel, column);
  if (panel.format == Format::bf16) return CHECK(packed == nearest_bf16(source));
  const double scale = panel.scale(channel, column / kGroup), offset = weight_offset(panel.format);
  if (scale == 0) return CHECK(std::abs(source) < 0x1p-18);
  CHECK(within(0.5001, panel.level(channel, column), std::clamp(source / scale, -offset, offset - 1)));
}

TEST_EACH_SET(packing_keeps_the_nearest_value_and_pads_with_zeros) {
  Random random(2);
  for (Format format : kFormats) {
    for (Dtype dtype : kDtypes) {
      for (auto [rows, columns] : {std::pair{1, 1}, {32, 32}, {17, 31}, {31, 33}, {32, 101}}) {
        describe("%s from dtype %d, %d x %d", name_of(format), int(dtype), rows, columns);
        std::vector<float> weights = random.floats(rows * columns);
        const float row_scales[] = {1, 0.02f, 1e4f, 1e-4f, 1e-7f, 0};
        for (int i = 0; i < rows * columns; ++i) weights[i] *= row_scales[i / columns % 6];
        const std::vector<uint8_t> bytes = encode(weights, dtype);
        const SourceRows source{bytes.data() + 1, dtype, rows, columns};

        // Different fills show any byte that packing leaves unwritten.
        Panel panel(format, columns, 0xFF), expected(format, columns, 0);
        CHECK(kernels.pack_panel(source, format, panel.bytes.data()));
        CHECK(portable().pack_panel(source_of(weights, columns), format, expected.bytes.data()));
        CHECK(panel.bytes == expected.bytes);

        for (int channel = 0; channel < kPanel; ++channel) {
          std::vector<float> row(columns + 1, kUntouched);
          kernels.unpack_row(panel.bytes.data(), format, channel, columns, nullptr, row.data());
          CHECK(row[columns] == kUntouched);
          for (int column = 0; column < round_up(columns, kGroup); ++column) {
            if (column < columns) CHECK(same_bits(row[column], panel.weight(channel, column)));
            if (channel < rows && column < columns) {
              check_weight(panel, channel, column, weights[channel * columns + column]);
            } else {
              CHECK(panel.weight(channel, column) == 0);
            }
          }
        }
      }
    }
  }
}

TEST_EACH_SET(q8_scales_span_the_largest_weight) {
  const std::vector<float> weights = Random(3).floats(kPanel * kGroup);
  Panel panel(Format::q8, kGroup);
  CHECK(kernels.pack_panel(source_of(weights, kGroup), Format::q8, panel.bytes.data()));
  for (int channel = 0; channel < kPanel; ++channel) {
    float largest = 0;
    for (int i = 0; i < kGroup; ++i) largest = std::max(largest, std::abs(weights[channel * kGroup + i]));
    CHECK(panel.scale(channel, 0) == from_half(to_half(largest / 127)));
  }
}

TEST_EACH_SET(q4_scales_beat_putting_the_extreme_on_the_last_level) {
  constexpr int kColumns = 8 * kGroup;
  const std::vector<float> weights = Random(4).floats(kPanel * kColumns);
  Panel panel(Format::q4, kColumns);
  CHECK(kernels.pack_panel(source_of(weights, kColumns), Format::q4, panel.bytes.data()));
  double error = 0, plain_error = 0;
  for (int at = 0; at < kPanel * kColumns; at += kGroup) {
    const float* group = &weights[at];
    const double scale =
        *std::max_element(group, group + kGroup, [](float a, float b) { return a * a < b * b; }) / -8;
    for (int i = 0; i < kGroup; ++i) {
      error += std::pow(panel.weight(at / kColumns, at % kColumns + i) - group[i], 2);
      plain_error += std::pow(std::min(std::rint(group[i] / scale), 7.0) * scale - group[i], 2);
    }
  }
  CHECK(error < 0.95 * plain_error);
}

TEST_EACH_SET(bf16_rounds_ties_to_even) {
  const std::vector<float> weights = {0x1.01p0f, 0x1.03p0f, 0x1.010002p0f, -0x1.02fffep0f, 0x1.ffp0f};
  const float expected[] = {1, 0x1.04p0f, 0x1.02p0f, -0x1.02p0f, 2};
  Panel panel(Format::bf16, 5);
  CHECK(kernels.pack_panel(source_of(weights, 5), Format::bf16, panel.bytes.data()));
  for (int i = 0; i < 5; ++i) CHECK(panel.weight(0, i) == expected[i]);
}

TEST_EACH_SET(packing_refuses_weights_that_are_not_finite_or_too_large) {
  constexpr int kRows = 19, kColumns = 37;
  for (Format format : kFormats) {
    for (Dtype dtype : kDtypes) {
      for (float bad : {NAN, -NAN, INFINITY, -INFINITY, 1e30f}) {
        for (int at : {0, 9 * kColumns + 31, kRows * kColumns - 1}) {
          describe("%s from dtype %d, %g at %d", name_of(format), int(dtype), bad, at);
          std::vector<float> weights(kRows * kColumns, 1);
          weights[at] = bad;
          const std::vector<uint8_t> bytes = encode(weights, dtype);
          Panel panel(format, kColumns);
          CHECK(!kernels.pack_panel({bytes.data() + 1, dtype, kRows, kColumns}, format, panel.bytes.data()));
        }
      }
    }
  }
}

TEST_EACH_SET(every_accepted_weight_unpacks_finite) {
  for (Format format : kFormats) {
    for (float large = 65504; large < 1e7f; large *= 2) {
      describe("%s, %g", name_of(format), large);
      Panel panel(format, 2);
      const bool accepted = kernels.pack_panel(source_of({large, -large}, 2), format, panel.bytes.data());
      CHECK(accepted || large > 65504);
      if (accepted) CHECK(within(large / 8, panel.weight(0, 0), large));
    }
  }
}

}  // namespace
}  // namespace longstride::testing
