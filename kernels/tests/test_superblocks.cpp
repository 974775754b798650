// K-quants: their activations' bounds, and products that are exact in integers within a superblock.
#include "runtime/matrix.h"
#include "tests/harness.h"
#include "tests/inputs.h"
#include "tests/panel.h"

namespace longstride::testing {
namespace {

constexpr Format kSuperFormats[] = {Format::q2, Format::q3, Format::q4, Format::q5, Format::q6};

// A random K-quant matrix, with a byte for each code. An `extreme` one has only the ends of each range.
struct KQuant {
  struct Superblock {
    float unit, minimum_unit = 0;
    int a[16] = {}, b[16] = {};  // for each 16 inputs
  };

  KQuant(Format format, int columns, bool extreme = false) : format(format), columns(columns) {
    Random random(46);
    const auto draw = [&](int row, int count) {
      return !extreme ? random.below(count) : (count - 1) * (row % 4 < 2 ? row % 2 : random.below(2));
    };
    for (int row = 0; row < kChannels; ++row) {
      for (int i = 0; i < columns; ++i) codes.push_back(uint8_t(draw(row, 1 << traits(format).bits)));
      for (int at = 0; at < columns; at += kSuperblock) {
        Superblock block{add_half(random.bell() / 512)};
        uint8_t bytes[16] = {};
        if (kind == Scaling::two_level_signed) {
          for (int i = 0; i < 16; ++i) bytes[i] = uint8_t(block.a[i] = draw(row / 4, 256) - 128);
        } else if (kind == Scaling::two_level_nibbles) {
          block.minimum_unit = add_half(random.bell() / 32);
          for (int i = 0; i < 16; ++i) {
            block.a[i] = draw(row / 4, 16);
            block.b[i] = draw(row / 8, 16);
            bytes[i] = uint8_t(block.a[i] + 16 * block.b[i]);
          }
        } else {
          block.minimum_unit = add_half(random.bell() / 32);
          for (int g = 0; g < kSuperGroups; ++g) {
            const int a = block.a[2 * g] = block.a[2 * g + 1] = draw(row / 4, 64);
            const int b = block.b[2 * g] = block.b[2 * g + 1] = draw(row / 8, 64);
            bytes[g % 4] |= g < 4 ? a : a / 16 * 64;
            bytes[4 + g % 4] |= g < 4 ? b : b / 16 * 64;
            if (g >= 4) bytes[4 + g] = uint8_t(a % 16 + b % 16 * 16);
          }
        }
        scaling.insert(scaling.end(), bytes, bytes + (kind == Scaling::two_level ? 12 : 16));
        blocks.push_back(block);
      }
    }
  }

  Matrix pack(const Kernels& kernels, const std::vector<int32_t>& order = {}) const {
    std::vector<int32_t> positions;
    for (int i = 0; i < columns; ++i) positions.push_back(8 * i);
    Matrix matrix(std::make_shared<Runtime>(kernels, 1), {format, kind, kSuperGroups}, kChannels, columns,
                  order);
    CHECK(matrix.pack_quantized(0, {kChannels, codes, {{traits(format).bits, positions}}, 0, scaling}));
    return matrix;
  }

  int level(int row, int column) const {
    return codes[row * columns + column] - (format == Format::q6 ? 32 : format == Format::q3 ? 4 : 0);
  }
  const Superblock& block(int row, int column) const {
    return blocks[(row * columns + column) / kSuperblock];
  }
  float weight(int row, int column) const {
    const Superblock& of = block(row, column);
    const int part = column % kSuperblock / 16;
    return float(level(row, column)) * (of.unit * float(of.a[part])) - of.minimum_unit * float(of.b[part]);
  }

  // As [row][32], with 64-bit sums.
  std::vector<float> products(const std::vector<float>& x) const {
    std::vector<float> totals(x.size() / columns * kPanel);
    for (size_t at = 0; at < x.size(); at += kSuperblock) {
      SuperActivations inputs;
      portable().quantize_super(&x[at], format, &inputs);
      for (int c = 0; c < kChannels; ++c) {
        const Superblock& of = block(c, int(at % columns));
        int64_t dot = 0, minimums = 0;
        for (int i = 0; i < kSuperblock; ++i) {
          dot += of.a[i / 16] * level(c, int(at % columns) + i) * inputs.values[i];
          minimums += of.b[i / 16] * inputs.values[i];
        }
        float& total = totals[at / columns * kPanel + c];
        total =
            std::fma(std::fma(float(minimums), -of.minimum_unit, float(dot) * of.unit), inputs.scale, total);
      }
    }
    return totals;
  }

  float add_half(float x) {
    const Half bits = to_half(x);
    scaling.insert(scaling.end(), {uint8_t(bits), uint8_t(bits >> 8)});
    return from_half(bits);
  }

  static constexpr int kChannels = kPanel - 1;
  Format format;
  Scaling kind = super_layout(format).scaling;
  int columns;
  std::vector<uint8_t> codes, scaling;
  std::vector<Superblock> blocks;
};

// Superblocks that press on every bound: one hard group repeated, and runs of different ones.
std::vector<float> hard_superblocks() {
  const std::vector<float> groups = hard_activations();
  std::vector<float> x(groups.begin(), groups.end() - groups.size() % kSuperblock);
  for (size_t at = 0; at < groups.size(); at += 7 * kGroup) {
    for (int i = 0; i < kSuperblock; ++i) x.push_back(groups[at + i % kGroup]);
  }
  // Seven values in each lane round up by nearly a half, and bring its sum to the limit.
  for (float sign : {1.0f, -1.0f}) {
    for (int i = 0; i < kSuperblock; ++i) x.push_back(sign * (i % 16 / 2 >= 6 && i % 2 ? 62.43f : 63.51f));
    for (int i = 0; i < kSuperblock; ++i) x.push_back(sign);
  }
  return x;
}

TEST_EACH_SET(superblock_activations_keep_their_bounds_and_waste_no_range) {
  const std::vector<float> x = hard_superblocks();
  int largest_lane = 0;
  for (size_t at = 0; at < x.size(); at += kSuperblock) {
    describe("superblock %zu", at / kSuperblock);
    SuperActivations got, expected;
    for (Format format : kSuperFormats) {
      kernels.quantize_super(&x[at], format, &got);
      portable().quantize_super(&x[at], format, &expected);
      CHECK(std::memcmp(&got, &expected, sizeof got) == 0);
    }
    const bool negligible = got.scale <= 0x1p-100;
    int lanes[16][2] = {}, top = 0, lane = 0;
    for (int i = 0; i < kSuperblock; ++i) {
      top = std::max(top, std::abs(got.values[i]));
      lane = std::max(lane, lanes[i / 16][i / 2 % 2] += std::abs(got.values[i]));
      CHECK(within(negligible ? 0x1p-93 : 0.5001 * got.scale, got.values[i] * double(got.scale), x[at + i]));
    }
    CHECK(top <= 127 && lane <= 511 && (negligible || top == 127 || lane >= 503));
    largest_lane = std::max(largest_lane, lane);
  }
  CHECK(largest_lane >= 510);
}

TEST_EACH_SET(a_k_quant_unpacks_to_its_own_weights) {
  for (Format format : kSuperFormats) {
    describe("%s", name_of(format));
    const KQuant source(format, 2 * kSuperblock);
    const Matrix matrix = source.pack(kernels);
    for (int row = 0; row < source.kChannels; ++row) {
      std::vector<float> got(source.columns);
      matrix.unpack_row(row, got.data());
      for (int i = 0; i < source.columns; ++i) CHECK(got[i] == source.weight(row, i));
    }
  }
}

// The long ones take several windows.
TEST_EACH_SET(products_of_k_quants_are_exact_for_any_row_count) {
  for (Format format : kSuperFormats) {
    for (auto [columns, most] : {std::pair{kSuperblock, kRowBlock}, {9 * kSuperblock, 19}}) {
      const KQuant source(format, columns);
      const Matrix matrix = source.pack(kernels);
      const std::vector<float> x = Random(47).floats(most * columns), expected = source.products(x);
      for (int rows = most; rows >= 1; rows -= columns > kSuperblock ? 9 : rows > 25 ? 13 : 1) {
        describe("%s, %d columns, %d rows", name_of(format), columns, rows);
        const int first = most - rows;  // so that a row meets every place in a tile
        CHECK(same_bits(matrix_products(matrix, &x[first * columns], rows),
                        std::span(expected).subspan(first * kPanel)));
      }
    }
  }
}

TEST_EACH_SET(extreme_k_quants_neither_saturate_nor_overflow) {
  const std::vector<float> x = hard_superblocks();
  const int all_rows = int(x.size()) / kSuperblock;
  for (Format format : kSuperFormats) {
    const KQuant source(format, kSuperblock, true);
    const Matrix matrix = source.pack(kernels);
    const std::vector<float> expected = source.products(x);
    for (int each : {1, kRowBlock}) {
      for (int first = 0; first < all_rows; first += each) {
        const int rows = std::min(each, all_rows - first);
        describe("%s, %d rows from %d", name_of(format), rows, first);
        CHECK(same_bits(matrix_products(matrix, &x[first * kSuperblock], rows),
                        std::span(expected).subspan(first * kPanel, rows * kPanel)));
      }
    }
  }
}

TEST_EACH_SET(a_k_quant_gathers_its_inputs_in_order_and_a_bad_row_spoils_only_itself) {
  constexpr int kColumns = 2 * kSuperblock, kRows = 3;
  const std::vector<int32_t> order = Random(48).permutation(kColumns);
  for (Format format : kSuperFormats) {
    for (float bad : {NAN, INFINITY}) {
      describe("%s, %g", name_of(format), bad);
      const KQuant source(format, kColumns);
      std::vector<float> x = Random(49).floats(kRows * kColumns), gathered;
      for (int i = 0; i < kRows * kColumns; ++i)
        gathered.push_back(x[i - i % kColumns + order[i % kColumns]]);
      const std::vector<float> expected = source.products(gathered);
      x[kColumns + 300] = bad;
      const std::vector<float> got = matrix_products(source.pack(kernels, order), x.data(), kRows);
      for (int i = 0; i < kRows * kPanel; ++i)
        CHECK(i / kPanel == 1 ? got[i] != got[i] : same_bits(got[i], expected[i]));
    }
  }
}

}  // namespace
}  // namespace longstride::testing
