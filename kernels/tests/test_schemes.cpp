// Imported schemes: packed without rounding, and multiplied in one order.
#include "runtime/matrix.h"
#include "tests/harness.h"
#include "tests/inputs.h"
#include "tests/reference_half.h"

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
    for (int i = 0; i < rows * packed; ++i) codes.push_back(random.below(2 * middle));
    for (int row = 0; row < rows; ++row) {
      for (int group = 0; group < groups; group += layout.span)
        add_span(std::min(layout.span, groups - group));
    }
  }

  Matrix pack(const Kernels& kernels, int threads = 1) const {
    constexpr int kShift = 3;
    const int bits = layout.format == Format::q8 ? 8 : 4;
    std::vector<uint8_t> bytes;
    for (int code : codes) {
      const int stored = (code - kShift) & (2 * middle - 1);
      bytes.push_back(uint8_t(stored >> 1 | (stored & 1) << 7));
    }
    std::vector<int32_t> low, high;
    for (int i = 0; i < packed; ++i) low.push_back(8 * i + 7), high.push_back(8 * i);
    Matrix matrix(std::make_shared<Runtime>(kernels, threads), layout, rows, columns, order);
    matrix.pack_quantized(0, {rows, bytes, {{1, low}, {bits - 1, high}}, kShift, scaling});
    return matrix;
  }

  int input(int column) const { return order.empty() ? column : order[column]; }
  float weight(int row, int column) const {
    const Group& group = params[row * groups + column / kGroup];
    return (float(codes[row * packed + column]) - group.zero) * group.scale + group.minimum;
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
          dot += (codes[row * packed + i] - middle) * value;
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

  std::vector<Activations> quantized(const float* x) const {
    std::vector<float> gathered;
    for (int i = 0; i < packed; ++i) gathered.push_back(input(i) < 0 ? 0 : x[input(i)]);
    std::vector<Activations> out(groups);
    portable().quantize(gathered.data(), packed, layout.format, out.data(), 1);
    return out;
  }

  Layout layout;
  int rows, columns, middle, packed, groups;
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

  void add_span(int count) {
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
      const std::vector<float> x = Random(45).floats(most * columns);
      std::vector<float> expected(most * kPanel);
      for (int row = 0; row < most; ++row) {
        const std::vector<Activations> activations = source.quantized(&x[row * columns]);
        for (int c = 0; c < source.rows; ++c) {
          double ideal;
          expected[row * kPanel + c] = source.product(c, activations, ideal);
          CHECK(within(1e-5 * std::sqrt(columns), expected[row * kPanel + c], ideal));
        }
      }
      for (const Kernels* kernels : instruction_sets()) {
        const Matrix matrix = source.pack(*kernels);
        for (int rows : {1, 2, 3, 4, 5, 6, 7, 9, 21, kRowBlock}) {
          if (rows > most) break;
          describe_scheme(source, rows);
          const int first = most - rows;
          std::vector<uint8_t> block(rows * matrix.prepared_bytes());
          for (int row = 0; row < rows; ++row) {
            matrix.prepare(&x[(first + row) * columns], block.data(), row, rows, 0, kSuperGroups);
            matrix.prepare(&x[(first + row) * columns], block.data(), row, rows, kSuperGroups);
          }
          std::vector<float> got(rows * kPanel, kUntouched);
          matrix.multiply(0, block.data(), rows, got.data(), kPanel);
          CHECK(same_bits(got, std::span(expected).subspan(first * kPanel)));
        }
      }
    }
  }
}

TEST(a_scheme_that_does_not_fit_its_matrix_is_refused) {
  const auto runtime = std::make_shared<Runtime>(portable(), 1);
  for (Layout layout : {Layout{Format::bf16, Scaling::single},
                        {Format::q4, Scaling::half, 0},
                        {Format::q4, Scaling::two_level, 4},
                        {Format::q8, Scaling::two_level, 8},
                        {Format::q5},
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
