// Imported schemes: packed without rounding, and multiplied in one order.
#include "runtime/matrix.h"
#include "tests/harness.h"
#include "tests/inputs.h"
#include "tests/panel.h"

namespace longstride::testing {
namespace {

std::vector<Layout> scheme_layouts() {
  std::vector<Layout> layouts;
  for (Format format : {Format::q4, Format::q8}) {
    layouts.insert(layouts.end(), {{format},
                                   {format, Scaling::half, 4},
                                   {format, Scaling::single, 1000},
                                   {format, Scaling::half_zero, 3},
                                   {format, Scaling::single_zero, 2},
                                   {format, Scaling::half_minimum, 1}});
  }
  layouts.insert(layouts.end(), {{Format::q5},
                                 {Format::q5, Scaling::half_minimum},
                                 {Format::iq4},
                                 {Format::iq4, Scaling::two_level_groups, kSuperGroups},
                                 {Format::fp4, Scaling::exponent, 4}});
  return layouts;
}

// A random quantised matrix, as a checkpoint would hold it. A code takes a byte, with its two fields swapped.
struct ImportedMatrix {
  struct Group {
    float scale, zero, minimum;
  };

  ImportedMatrix(Layout layout, int rows, int columns, bool shuffled)
      : layout(layout), rows(rows), columns(columns), middle(weight_offset(layout.format)) {
    if (shuffled) {
      order = random.permutation(columns);
      for (int i = 0; i < 5; ++i) order.insert(order.begin() + random.below(columns), -1);
    }
    packed = shuffled ? int(order.size()) : columns;
    groups = ceil_div(packed, kGroup);
    for (int i = 0; i < rows * packed; ++i) codes.push_back(random.below(1 << bits));
    for (int row = 0; row < rows; ++row) {
      for (int group = 0; group < groups; group += layout.span)
        add_span(std::min(layout.span, groups - group));
    }
  }

  Matrix pack(const Kernels& kernels, int threads = 1) const {
    constexpr int kShift = 3;
    std::vector<uint8_t> bytes;
    for (int code : codes) {
      const int stored = (code - kShift) & ((1 << bits) - 1);
      bytes.push_back(uint8_t(stored >> 1 | (stored & 1) << 7));
    }
    std::vector<int32_t> low, high;
    for (int i = 0; i < packed; ++i) low.push_back(8 * i + 7), high.push_back(8 * i);
    Matrix matrix(std::make_shared<Runtime>(kernels, threads), layout, rows, columns, order);
    CHECK(matrix.pack_quantized(0, {rows, bytes, {{1, low}, {bits - 1, high}}, kShift, scaling}));
    return matrix;
  }

  int input(int column) const { return order.empty() ? column : order[column]; }
  int level(int row, int column) const {
    const int code = codes[row * packed + column];
    return traits(layout.format).levels ? traits(layout.format).levels[code] : code - middle;
  }
  float weight(int row, int column) const {
    const Group& group = params[row * groups + column / kGroup];
    return (float(level(row, column) + middle) - group.zero) * group.scale + group.minimum;
  }

  // Eight groups' levels, then their offsets. `ideal` is the same sum with no regrouping.
  float product(int row, const std::vector<Activations>& x, double& ideal) const {
    float total = 0;
    ideal = 0;
    for (int first = 0; first < groups; first += 8) {
      const int end = std::min(groups, first + 8);
      int sums[8] = {};
      for (int g = first; g < end; ++g) {
        int dot = 0;
        for (int i = g * kGroup; i < std::min(packed, (g + 1) * kGroup); ++i) {
          const int value = x[g].values[i % kGroup];
          dot += level(row, i) * value;
          sums[g - first] += value;
          ideal += double(weight(row, i)) * value * x[g].scale;
        }
        total = std::fma(float(dot), params[row * groups + g].scale * x[g].scale, total);
      }
      for (int g = first; g < end && layout.has_offsets(); ++g) {
        const Group& group = params[row * groups + g];
        const float offset = std::fma(float(middle) - group.zero, group.scale, group.minimum);
        total = std::fma(float(sums[g - first]) * x[g].scale, offset, total);
      }
    }
    return total;
  }

  // Both as [row of x][32].
  std::vector<float> products(const std::vector<float>& x, std::vector<double>& ideal) const {
    std::vector<float> totals(x.size() / columns * kPanel);
    ideal.assign(totals.size(), 0);
    for (size_t at = 0; at < totals.size(); at += kPanel) {
      const std::vector<Activations> activations = quantized(&x[at / kPanel * columns]);
      for (int c = 0; c < rows; ++c) totals[at + c] = product(c, activations, ideal[at + c]);
    }
    return totals;
  }

  std::vector<Activations> quantized(const float* x) const {
    std::vector<float> gathered;
    for (int i = 0; i < packed; ++i) gathered.push_back(input(i) < 0 ? 0 : x[input(i)]);
    std::vector<Activations> out(groups);
    portable().quantize(gathered.data(), packed, layout.format, out.data(), 1);
    return out;
  }

  Layout layout;
  int rows, columns, middle, packed, groups, bits = traits(layout.format).bits;
  Random random{44};
  std::vector<int32_t> order, codes;
  std::vector<Group> params;  // [row][group]
  std::vector<uint8_t> scaling;

 private:
  // Appends a number to `scaling`, and returns what was stored.
  float add_number(float x) {
    const bool half = layout.halves() > 0;
    const uint32_t bits = half ? to_half(x) : std::bit_cast<uint32_t>(x);
    for (int i = 0; i < (half ? 2 : 4); ++i) scaling.push_back(uint8_t(bits >> 8 * i));
    return half ? from_half(Half(bits)) : x;
  }

  // Appends a byte for each group of a span, of which the row has `count`.
  template <class ScaleOf>
  void add_bytes(int count, int bytes, ScaleOf scale_of) {
    for (int g = 0; g < layout.span; ++g) {
      scaling.push_back(uint8_t(random.below(bytes)));
      if (g < count) params.push_back({scale_of(scaling.back()), float(middle), -0.0f});
    }
  }

  void add_span(int count) {
    if (layout.scaling == Scaling::exponent) {
      return add_bytes(count, 125, [](uint8_t e) { return std::ldexp(1.0f, e - 128); });
    }
    if (layout.scaling == Scaling::two_level_groups) {
      const float unit = add_number(random.bell() / 8192);
      return add_bytes(count, 256, [=](uint8_t a) { return unit * float(int8_t(a)); });
    }
    Group group{add_number(random.bell() / float(middle)), float(middle), -0.0f};
    if (layout.scaling == Scaling::half_zero || layout.scaling == Scaling::single_zero) {
      group.zero = add_number(float(random.below(2 * middle)));
    }
    if (layout.scaling == Scaling::half_minimum) group = {group.scale, 0, add_number(random.bell())};
    params.insert(params.end(), count, group);
  }
};

void describe_scheme(const ImportedMatrix& source, int rows = 0) {
  describe("%s, scaling %d, span %d, %d of %d columns, %d rows", name_of(source.layout.format),
           int(source.layout.scaling), source.layout.span, source.columns, source.packed, rows);
}

TEST_EACH_SET(an_imported_scheme_unpacks_to_its_own_weights) {
  for (Layout layout : scheme_layouts()) {
    for (auto [columns, shuffled] : {std::pair{1, false}, {301, false}, {283, true}}) {
      const ImportedMatrix source(layout, 37, columns, shuffled);
      describe_scheme(source);
      const Matrix matrix = source.pack(kernels, 2);
      for (int row = 0; row < source.rows; ++row) {
        std::vector<float> got(columns + 1, kUntouched), expected = got;
        matrix.unpack_row(row, got.data());
        for (int i = 0; i < source.packed; ++i) {
          if (source.input(i) >= 0) expected[source.input(i)] = source.weight(row, i);
        }
        CHECK(same_bits(got, expected));
      }
    }
  }
}

// The long ones take several windows.
TEST(products_of_imported_schemes_are_exact_for_any_row_count) {
  for (Layout layout : scheme_layouts()) {
    for (auto [columns, shuffled, most] :
         {std::tuple{45, false, kRowBlock}, {333, true, 21}, {4200, false, 2}}) {
      const ImportedMatrix source(layout, kPanel - 1, columns, shuffled);
      describe_scheme(source);
      std::vector<double> ideal;
      const std::vector<float> x = Random(45).floats(most * columns), expected = source.products(x, ideal);
      for (size_t i = 0; i < ideal.size(); ++i)
        CHECK(within(1e-5 * std::sqrt(columns), expected[i], ideal[i]));
      for (const Kernels* kernels : instruction_sets()) {
        const Matrix matrix = source.pack(*kernels);
        for (int rows : {1, 2, 3, 4, 5, 6, 7, 9, 21, kRowBlock}) {
          if (rows > most) break;
          describe_scheme(source, rows);
          const int first = most - rows;
          CHECK(same_bits(matrix_products(matrix, &x[first * columns], rows),
                          std::span(expected).subspan(first * kPanel)));
        }
      }
    }
  }
}

// Each channel's weights are the lowest or the highest level: all alike, in runs, or at random.
TEST_EACH_SET(extreme_imported_weights_neither_saturate_nor_overflow) {
  const std::vector<float> x = hard_activations();
  const int all_rows = int(x.size()) / kGroup;
  for (auto [layout, lowest, highest] : {std::tuple{Layout{Format::q5}, 0, 31},
                                         {Layout{Format::iq4}, 0, 15},
                                         {Layout{Format::fp4, Scaling::exponent, 4}, 15, 7}}) {
    ImportedMatrix source(layout, kPanel, kGroup, false);
    for (int at = 0; at < kPanel * kGroup; ++at) {
      const int channel = at / kGroup, pattern = channel % 16 / 2;
      const bool high = pattern < 6 ? (at % kGroup >> pattern & 1) != channel % 2 : source.random.below(2);
      source.codes[at] = high ? highest : lowest;
    }
    const Matrix matrix = source.pack(kernels);
    std::vector<double> ideal;
    const std::vector<float> expected = source.products(x, ideal);
    for (int each : {1, 3, kRowBlock}) {
      for (int first = 0; first < all_rows; first += each) {
        const int rows = std::min(each, all_rows - first);
        describe_scheme(source, rows);
        CHECK(same_bits(matrix_products(matrix, &x[first * kGroup], rows),
                        std::span(expected).subspan(first * kPanel, rows * kPanel)));
      }
    }
  }
}

// One row of IQ4_XS's shape: 128 bytes of codes, a half, and then eight scales of 6 bits, less 32.
TEST(a_scaling_is_read_from_among_the_codes) {
  const Layout layout{Format::iq4, Scaling::two_level_groups, kSuperGroups};
  Matrix matrix(std::make_shared<Runtime>(portable(), 1), layout, 1, kSuperblock);
  std::vector<uint8_t> row(130, 0x88);  // level 1
  const Half unit = to_half(0.25f);
  std::memcpy(&row[128], &unit, sizeof unit);
  row.insert(row.end(), {0, 1, 31, 32, 33, 63, 64 + 7, 128 + 40});
  std::vector<int32_t> codes, scales;
  for (int i = 0; i < kSuperblock; ++i) codes.push_back(4 * i);
  for (int g = 0; g < kSuperGroups; ++g) scales.push_back(8 * (130 + g));
  const auto pack = [&](std::vector<int32_t> halves, std::vector<BitField> fields) {
    return matrix.pack_quantized(0, {1, row, {{4, codes}}, 0, {}, InlineScaling{halves, fields, -32}});
  };
  CHECK(pack({1024}, {{6, scales}}));
  float weights[kSuperblock];
  matrix.unpack_row(0, weights);
  for (int i = 0; i < kSuperblock; ++i) CHECK(weights[i] == 0.25f * float(row[130 + i / kGroup] % 64 - 32));

  for (int32_t position : {-16, 24, 8 * 137}) CHECK_REFUSED(pack({position}, {{6, scales}}));
  CHECK_REFUSED(pack({}, {{6, scales}}));
  CHECK_REFUSED(pack({1024}, {}));
  CHECK_REFUSED(pack({1024}, {{6, scales}, {3, scales}}));
  CHECK_REFUSED(pack({1024}, {{6, std::span(scales).first(7)}}));
  row[129] = 0x7C;  // infinity
  CHECK(!pack({1024}, {{6, scales}}));
}

TEST(a_scheme_that_does_not_fit_its_matrix_is_refused) {
  const auto runtime = std::make_shared<Runtime>(portable(), 1);
  for (Layout layout : {Layout{Format::bf16, Scaling::single},
                        {Format::q4, Scaling::half, 0},
                        {Format::q4, Scaling::two_level, 4},
                        {Format::q8, Scaling::two_level, 8},
                        {Format::q5, Scaling::half, 2},
                        {Format::q5, Scaling::single},
                        {Format::q2},
                        {Format::q3, Scaling::two_level_nibbles, 8},
                        {Format::iq4, Scaling::two_level_groups, 4},
                        {Format::fp4},
                        {Format::q4, Scaling::exponent, 4},
                        {Format::q6, Scaling::two_level, 8},
                        {Format::q4, Scaling::two_level_signed, 8}}) {
    CHECK_REFUSED(Matrix(runtime, layout, 1, kSuperblock));
  }
  CHECK_REFUSED(Matrix(runtime, {Format::q4, Scaling::two_level, 8}, 1, kGroup));
  for (const std::vector<int32_t>& order : {std::vector{0}, {0, 0}, {0, 2}, {0, -1}, {0, 1, -2}, {1, 0, 1}}) {
    CHECK_REFUSED(Matrix(runtime, Format::q4, 1, 2, order));
  }
  Matrix matrix(runtime, {Format::q4, Scaling::single}, 1, 1);
  const uint8_t bytes[8] = {};
  const std::span codes(bytes, 5), scaling(bytes, 4);
  const int32_t first[] = {0}, two[] = {0, 4};
  matrix.pack_quantized(0, {1, codes, {{4, first}}, 0, scaling});
  CHECK_REFUSED(matrix.pack(0, bytes, 4, Dtype::f32));
  CHECK_REFUSED(matrix.pack_quantized(kPanel, {1, codes, {{4, first}}, 0, scaling}));
  CHECK_REFUSED(matrix.pack_quantized(0, {2, bytes, {{4, first}}, 0, bytes}));
  CHECK_REFUSED(matrix.pack_quantized(0, {0, codes, {{4, first}}, 0, scaling}));
  CHECK_REFUSED(matrix.pack_quantized(0, {1, codes, {{4, first}}, 0, codes}));
  CHECK_REFUSED(matrix.pack_quantized(0, {1, codes, {{4, two}}, 0, scaling}));
  CHECK_REFUSED(matrix.pack_quantized(0, {1, codes, {{4, first}, {1, first}}, 0, scaling}));
  for (int32_t position : {-1, 30, 37, 1 << 30}) {
    CHECK_REFUSED(matrix.pack_quantized(0, {1, codes, {{4, {&position, 1}}}, 0, scaling}));
  }
}

}  // namespace
}  // namespace longstride::testing
