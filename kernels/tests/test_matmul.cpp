// Matrix products. Their order of rounding is fixed, so the reference is exact.
#include "runtime/program.h"
#include "tests/harness.h"
#include "tests/inputs.h"
#include "tests/panel.h"

namespace longstride::testing {
namespace {

constexpr int kOutStride = kPanel + 3;

// One channel of one row: a 64-bit dot product per group, or one fused multiply-add per bf16 weight.
float exact_product(const Panel& panel, int channel, const float* x, int columns) {
  float total = 0;
  if (panel.format == Format::bf16) {
    for (int i = 0; i < columns; ++i) total = std::fma(x[i], panel.weight(channel, i), total);
    return total;
  }
  for (int at = 0; at < columns; at += kGroup) {
    Activations group;
    portable().quantize(x + at, std::min(kGroup, columns - at), panel.format, &group, 1);
    int64_t dot = 0;
    for (int i = 0; i < kGroup; ++i) dot += panel.level(channel, at + i) * group.values[i];
    total = std::fma(float(dot), panel.scale(channel, at / kGroup) * group.scale, total);
  }
  return total;
}

// As [row][kOutStride].
std::vector<float> exact_products(const Panel& panel, const float* x, int rows, int columns) {
  std::vector<float> out(rows * kOutStride, kUntouched);
  for (int row = 0; row < rows; ++row) {
    for (int channel = 0; channel < kPanel; ++channel) {
      out[row * kOutStride + channel] = exact_product(panel, channel, x + row * columns, columns);
    }
  }
  return out;
}

std::vector<float> products(const Kernels& kernels, const Panel& panel, const float* x, int rows,
                            int columns) {
  std::vector<float> out(rows * kOutStride, kUntouched);
  if (panel.format == Format::bf16) {
    std::vector<float> block(round_up(columns, kGroup) * rows);
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < columns; ++i)
        block[(i / kGroup * rows + row) * kGroup + i % kGroup] = x[row * columns + i];
    }
    kernels.multiply_bf16(panel.bytes.data(), columns, block.data(), rows, out.data(), kOutStride);
    return out;
  }
  std::vector<Activations> groups(ceil_div(columns, kGroup) * rows);
  for (int row = 0; row < rows; ++row) {
    kernels.quantize(x + row * columns, columns, panel.format, &groups[row], rows);
  }
  kernels.multiply_quantized(panel.bytes.data(), panel.format, columns, groups.data(), rows, out.data(),
                             kOutStride, nullptr);
  return out;
}

Panel packed_panel(const std::vector<float>& weights, Format format, int columns) {
  Panel panel(format, columns);
  CHECK(portable().pack_panel(source_of(weights, columns), format, panel.bytes.data()));
  return panel;
}

TEST_EACH_SET(products_are_exact_for_every_row_count) {
  Random random(6);
  for (Format format : kFormats) {
    for (int columns : {1, 32, 77}) {
      const Panel panel = packed_panel(random.floats(kPanel * columns), format, columns);
      const std::vector<float> x = random.floats(kRowBlock * columns);
      const std::vector<float> expected = exact_products(panel, x.data(), kRowBlock, columns);
      for (int rows = 1; rows <= kRowBlock; ++rows) {
        describe("%s, %d columns, %d rows", name_of(format), columns, rows);
        const int first = kRowBlock - rows;  // so that a row meets every place in a tile
        CHECK(same_bits(products(kernels, panel, &x[first * columns], rows, columns),
                        std::span(expected).subspan(first * kOutStride)));
      }
    }
  }
}

// Long panels are multiplied in pieces, for the sake of prefetching.
TEST_EACH_SET(products_are_exact_for_long_panels) {
  Random random(43);
  for (Format format : kFormats) {
    for (auto [columns, rows] : {std::pair{2048, 7}, {2049, 19}, {4999, 1}, {4999, 7}}) {
      describe("%s, %d columns", name_of(format), columns);
      const Panel panel = packed_panel(random.floats(kPanel * columns), format, columns);
      const std::vector<float> x = random.floats(rows * columns);
      CHECK(same_bits(products(kernels, panel, x.data(), rows, columns),
                      exact_products(panel, x.data(), rows, columns)));
    }
  }
}

// Each channel's weights are the lowest or the highest level: all alike, in runs, or at random.
Panel extreme_panel(Format format) {
  Random random(7);
  Panel panel(format, kGroup);
  for (int channel = 0; channel < kPanel; ++channel) {
    panel.set_scale(channel, 0, to_half(1));
    for (int i = 0; i < kGroup; ++i) {
      const int pattern = channel % 16 / 2;
      const bool high = pattern < 6 ? (i >> pattern & 1) != channel % 2 : random.below(2);
      panel.set_level(channel, i, high ? weight_offset(format) - 1 : -weight_offset(format));
    }
  }
  return panel;
}

TEST_EACH_SET(extreme_weights_neither_saturate_nor_overflow) {
  const std::vector<float> x = hard_activations();
  const int all_rows = int(x.size()) / kGroup;
  for (Format format : {Format::q8, Format::q4}) {
    const Panel panel = extreme_panel(format);
    const std::vector<float> expected = exact_products(panel, x.data(), all_rows, kGroup);
    for (int each : {1, 2, 3, 5, kRowBlock}) {
      for (int first = 0; first < all_rows; first += each) {
        const int rows = std::min(each, all_rows - first);
        describe("%s, %d rows from %d", name_of(format), rows, first);
        CHECK(same_bits(products(kernels, panel, &x[first * kGroup], rows, kGroup),
                        std::span(expected).subspan(first * kOutStride, rows * kOutStride)));
      }
    }
  }
}

TEST_EACH_SET(products_are_close_to_those_of_the_unquantised_numbers) {
  constexpr int kRows = 7, kColumns = 333;
  const std::vector<float> weights = Random(8).floats(kPanel * kColumns),
                           x = Random(9).floats(kRows * kColumns);
  for (auto [format, tolerance] : {std::pair{Format::q8, 0.012}, {Format::q4, 0.1}, {Format::bf16, 0.002}}) {
    const auto got = products(kernels, packed_panel(weights, format, kColumns), x.data(), kRows, kColumns);
    double error = 0, size = 0;
    for (int row = 0; row < kRows; ++row) {
      for (int channel = 0; channel < kPanel; ++channel) {
        double sum = 0;
        for (int i = 0; i < kColumns; ++i)
          sum += double(x[row * kColumns + i]) * weights[channel * kColumns + i];
        error += std::pow(got[row * kOutStride + channel] - sum, 2);
        size += sum * sum;
      }
    }
    describe("%s, relative error %g", name_of(format), std::sqrt(error / size));
    CHECK(std::sqrt(error / size) < tolerance);
  }
}

TEST_EACH_SET(a_row_that_is_not_finite_spoils_itself_and_no_other) {
  constexpr int kRows = 7, kColumns = 70, kBadRow = 2;
  for (Format format : kFormats) {
    for (float bad : {NAN, INFINITY}) {
      describe("%s, %g", name_of(format), bad);
      const Panel panel = packed_panel(Random(10).floats(kPanel * kColumns), format, kColumns);
      std::vector<float> x = Random(11).floats(kRows * kColumns);
      const std::vector<float> clean = products(kernels, panel, x.data(), kRows, kColumns);
      x[kBadRow * kColumns + 40] = bad;
      const std::vector<float> got = products(kernels, panel, x.data(), kRows, kColumns);
      for (int i = 0; i < kRows * kOutStride; ++i) {
        const bool spoilt = i / kOutStride == kBadRow && i % kOutStride < kPanel;
        CHECK(spoilt ? !std::isfinite(got[i]) : same_bits(got[i], clean[i]));
      }
    }
  }
}

// Wide and tall enough that threads share the quantising too, and rows fill more than one block.
TEST(a_programs_linear_op_is_exact_however_it_is_split) {
  constexpr int kRows = 70, kColumns = 301, kChannels = 41, kWidth = 2 * kPanel;
  Random random(12);
  const auto x = random.floats(kRows * kColumns), weights = random.floats(kChannels * kColumns),
             bias = random.floats(kWidth);
  const auto middle = weights.begin() + kPanel * kColumns;
  for (Format format : kFormats) {
    const std::vector<float> expected[] = {
        exact_products(packed_panel({weights.begin(), middle}, format, kColumns), x.data(), kRows, kColumns),
        exact_products(packed_panel({middle, weights.end()}, format, kColumns), x.data(), kRows, kColumns)};
    for (int threads : {1, 2, 5}) {
      const auto runtime = std::make_shared<Runtime>(*instruction_sets()[0], threads);
      const auto matrix = std::make_shared<Matrix>(runtime, format, kChannels, kColumns);
      const uint8_t* bytes = source_of(weights, kColumns).data;
      CHECK(matrix->pack(kPanel, bytes + kPanel * kColumns * 4, (kChannels - kPanel) * kColumns * 4,
                         Dtype::f32));
      CHECK(matrix->pack(0, bytes, kPanel * kColumns * 4, Dtype::f32));

      Program program(runtime, std::make_shared<KvStore>(std::vector<KvShape>{{1, 2}}, 3), kRows, 1);
      const View in{program.add_buffer(kColumns + 3, false), 3, kColumns};
      const View out{program.add_buffer(kWidth + 1, false), 1, kWidth};
      program.linear(in, matrix, bias, out);
      for (int row = 0; row < kRows; ++row)
        std::copy_n(&x[row * kColumns], kColumns, program.rows_of(in)[row]);
      for (int rows : {1, 2, 17, 64, 65, kRows}) {
        describe("%s, %d threads, %d rows", name_of(format), threads, rows);
        for (int row = 0; row < rows; ++row) std::fill_n(program.rows_of(out)[row], kWidth, kUntouched);
        CHECK(program.run({{std::vector<int32_t>(rows), rows, {}, {0, 1, 2}, 0}}));
        for (int row = 0; row < rows; ++row) {
          const float* got = program.rows_of(out)[row];
          for (int c = 0; c < kWidth; ++c) {
            CHECK(same_bits(got[c], expected[c / kPanel][row * kOutStride + c % kPanel] + bias[c]));
          }
        }
      }
    }
  }
}

// A read that skipped memory would flatter the limit that decoding is measured against.
TEST_EACH_SET(reading_memory_sees_every_word) {
  const std::vector<int32_t> words = Random(13).tokens(24 * kLine / 4, 1 << 30);
  uint32_t expected = 0;
  for (int32_t word : words) expected ^= word;
  for (int streams : {1, 2, 3, 8}) {
    CHECK(kernels.read_memory(reinterpret_cast<const uint8_t*>(words.data()), words.size() * 4, streams) ==
          expected);
  }
}

}  // namespace
}  // namespace longstride::testing
