// Adapters' updates: right, the same on every instruction set, and each row's own.
#include "tests/workbench.h"

namespace longstride::testing {
namespace {

// A product that stacks two matrices. Adapter 1 updates both, adapter 2 the second, and adapter 3 neither.
struct AdaptedProduct {
  static constexpr int kFirst = 32, kSecond = 45, kWidth = 96, kRows = 90;
  struct Thin {
    int adapter, first_row, rows, rank;
    double scale;
    std::vector<float> a, b;
  };

  AdaptedProduct(const Kernels& kernels, int threads, int columns, bool narrowed = false, bool adapted = true)
      : bench(kernels, threads), in(bench.buffer(columns, narrowed)), out(bench.buffer(kWidth, narrowed)) {
    Random random(71);
    x = random.floats(kRows * columns);
    const auto matrix =
        bench.matrix(Format::q8, kFirst + kSecond, random.floats((kFirst + kSecond) * columns));
    thins = {{1, 0, kFirst, 16, 2}, {1, kFirst, kSecond, 3, 0.5}, {2, kFirst, kSecond, 37, 4e4}};
    std::vector<Update> updates;
    for (Thin& thin : thins) {
      thin.a = random.floats(thin.rank * columns, 0.1f);
      thin.b = random.floats(thin.rows * thin.rank, float(1 / thin.scale));  // some are subnormal in f16
      const auto weights = std::make_shared<LowRank>(*bench.runtime, thin.rank, thin.a, thin.b, thin.scale);
      if (adapted) updates.push_back({thin.adapter, thin.first_row / kPanel, weights});
    }
    bench.program.linear(in, matrix, random.floats(kWidth), out, updates);
  }

  // Runs the rows from `first` on, as spans of (adapter, rows). Each has one more row if `out` is narrowed.
  std::vector<float> run(const std::vector<std::pair<int, int>>& parts, int first = 0) {
    const int unwanted = bench.program.rows_of(out).narrowed;
    std::vector<Span> spans;
    int total = 0;
    for (auto [adapter, rows] : parts) {
      spans.push_back(span_of(rows + unwanted, rows + unwanted, {}, rows));
      spans.back().adapter = adapter;
      total += rows;
    }
    bench.write(in, rows_in(x, in.width, first, total));
    CHECK(bench.program.run(spans));
    return bench.read(out, total);
  }

  Workbench bench;
  const View in, out;
  std::vector<float> x;
  std::vector<Thin> thins;
};

TEST_EACH_SET(an_adapter_adds_its_scaled_product) {
  constexpr int kWidth = AdaptedProduct::kWidth;
  for (int columns : {1, 15, 16, 41, 160}) {
    for (int adapter : {1, 2}) {
      describe("%d columns, adapter %d", columns, adapter);
      AdaptedProduct product(kernels, 1, columns);
      const std::vector<float> base = product.run({{0, 5}}), got = product.run({{adapter, 5}});
      std::vector<double> expected(base.begin(), base.end()), bounds(base.size());
      for (const auto& thin : product.thins) {
        for (int at = 0; thin.adapter == adapter && at < 5 * thin.rows; ++at) {
          const int row = at / thin.rows, channel = at % thin.rows,
                    to = row * kWidth + thin.first_row + channel;
          for (int i = 0; i < thin.rank * columns; ++i) {
            const double term = thin.scale * thin.b[channel * thin.rank + i / columns] * thin.a[i] *
                                product.x[row * columns + i % columns];
            expected[to] += term;
            bounds[to] += 0x1p-10 * std::abs(term) + kRounding * std::abs(base[to]);  // two roundings to f16
          }
        }
      }
      for (size_t i = 0; i < got.size(); ++i) CHECK(within(bounds[i], got[i], expected[i]));
    }
  }
}

TEST_EACH_SET(a_row_of_a_mixed_batch_has_the_bits_that_it_has_alone) {
  const std::vector<std::pair<int, int>> parts = {{1, 7}, {0, 3}, {2, 1}, {2, 58}, {3, 2}, {1, 19}};
  AdaptedProduct alone(portable(), 1, 41), unadapted(portable(), 1, 41, false, false);
  std::vector<float> expected;
  for (int first = 0; auto [adapter, rows] : parts) {
    for (int row = 0; row < rows; ++row) {
      const std::vector<float> one = (adapter % 3 ? alone : unadapted).run({{adapter, 1}}, first++);
      expected.insert(expected.end(), one.begin(), one.end());
    }
  }
  for (int threads : {1, 3}) {
    for (bool narrowed : {false, true})
      CHECK(same_bits(AdaptedProduct(kernels, threads, 41, narrowed).run(parts), expected));
  }
  check_hash(expected, 0x8C826B44FACFC206u);
}

TEST(an_update_that_does_not_fit_is_refused) {
  Workbench bench(portable(), 1);
  const View in = bench.buffer(8), out = bench.buffer(64);
  const auto matrix = bench.matrix(Format::q8, 64, std::vector<float>(64 * 8));
  const auto thin = [&](int rank, size_t a, size_t b, float value = 1, double scale = 1) {
    return std::make_shared<LowRank>(*bench.runtime, rank, std::vector(a, value), std::vector(b, 1.0f),
                                     scale);
  };
  CHECK_REFUSED(thin(0, 8, 32));
  CHECK_REFUSED(thin(3, 8, 32));
  CHECK_REFUSED(thin(1, 0, 32));
  CHECK_REFUSED(thin(1, 8, 32, NAN));
  CHECK_REFUSED(thin(1, 8, 32, 1, 1e300));
  CHECK_REFUSED(bench.program.linear(in, matrix, {}, out, {{0, 0, thin(1, 8, 32)}}));
  CHECK_REFUSED(bench.program.linear(in, matrix, {}, out, {{1, 0, thin(1, 9, 32)}}));
  CHECK_REFUSED(bench.program.linear(in, matrix, {}, out, {{1, 1, thin(1, 8, 33)}}));
  CHECK_REFUSED(bench.program.linear(in, matrix, {}, out, {{1, 0, thin(1, 8, 64)}, {1, 1, thin(1, 8, 32)}}));
  Span span = span_of(1, 1);
  span.adapter = -1;
  CHECK_REFUSED(bench.program.run({span}));
}

}  // namespace
}  // namespace longstride::testing
