// The ops of encoders: layer norms, activations, attention within spans, and pooling.
#include "tests/workbench.h"

namespace longstride::testing {
namespace {

TEST_EACH_SET(layer_norm_matches_double_precision) {
  Random random(71);
  for (int n : {2, 15, 16, 17, 100}) {
    describe("n = %d", n);
    const std::vector<float> x = random.floats(n, 3), weight = random.floats(n), bias = random.floats(n);
    std::vector<float> got = x, expected(n);
    kernels.layer_norm(got.data(), weight.data(), bias.data(), n, 0.01f, got.data());
    portable().layer_norm(x.data(), weight.data(), bias.data(), n, 0.01f, expected.data());
    CHECK(same_bits(got, expected));
    double mean = 0, variance = 0;
    for (double value : x) mean += value / n;
    for (double value : x) variance += (value - mean) * (value - mean) / n;
    for (int i = 0; i < n; ++i) {
      CHECK(within(1e-5, got[i], (x[i] - mean) / std::sqrt(variance + 0.01) * weight[i] + bias[i]));
    }
  }
}

TEST_EACH_SET(gelu_matches_the_error_function) {
  std::vector<float> x = {0, 1e30f, -1e30f};
  for (int i = -600; i <= 600; ++i) x.push_back(i * 0.025f);
  std::vector<float> got(x.size()), expected(x.size());
  kernels.activate(x.data(), Activation::gelu, int(x.size()), got.data());
  portable().activate(x.data(), Activation::gelu, int(x.size()), expected.data());
  CHECK(same_bits(got, expected));
  for (size_t i = 0; i < x.size(); ++i) {
    describe("x = %g", x[i]);
    CHECK(within(4e-6, got[i], x[i] * 0.5 * std::erfc(-x[i] / std::sqrt(2.0))));
  }
}

// Spans of 5 and 90 rows. Each row is its own query, key and value, in two heads.
std::vector<float> attended(const Kernels& kernels, int before, int after, bool biased) {
  constexpr int kSize = 10, kWidth = 2 * kSize, kFirst = 5, kRows = 95, kOffsets = 2 * kRows + 1;
  Random random(72);
  const std::vector<float> x = random.floats(kRows * kWidth, 2);
  const std::vector<float> bias = random.floats(biased ? 2 * kOffsets : 0);
  Workbench bench(kernels, 3);
  const View in = bench.buffer(kWidth), out = bench.buffer(kWidth);
  bench.program.attend_spans(in, in, in, kSize, 0.1f, before, after, bias, out);
  bench.write(in, x);
  CHECK(bench.program.run({span_of(kFirst, kFirst), span_of(kRows - kFirst, kRows - kFirst, {}, 0, 1)}));
  const std::vector<float> got = bench.read(out, kRows);
  for (int row = 0; row < kRows; ++row) {
    describe("row %d, window %d and %d", row, before, after);
    const int first = std::max(row < kFirst ? 0 : kFirst, row - before);
    const int last = std::min((row < kFirst ? kFirst : kRows) - 1, row + after);
    for (int head = 0; head < 2; ++head) {
      const auto at = [&](int r, int d) { return r * kWidth + head * kSize + d; };
      double sums[kSize] = {}, total = 0;
      for (int other = first; other <= last; ++other) {
        double score = biased ? bias[head * kOffsets + kRows + row - other] : 0;
        for (int d = 0; d < kSize; ++d) score += 0.1 * x[at(row, d)] * x[at(other, d)];
        for (int d = 0; d < kSize; ++d) sums[d] += std::exp(score) * x[at(other, d)];
        total += std::exp(score);
      }
      for (int d = 0; d < kSize; ++d) CHECK(within(2e-5, got[at(row, d)], sums[d] / total));
    }
  }
  return got;
}

TEST_EACH_SET(a_query_sees_its_window_of_its_own_span) {
  for (auto [before, after] : {std::pair{1000, 1000}, {1000, 0}, {3, 3}, {0, 0}}) {
    for (bool biased : {false, true}) {
      CHECK(same_bits(attended(kernels, before, after, biased), attended(portable(), before, after, biased)));
    }
  }
}

TEST(pooling_skips_rows_without_weight) {
  Workbench bench(portable(), 2);
  const View in = bench.buffer(2), weights = bench.buffer(1);
  const View sums = bench.buffer(2, true), tops = bench.buffer(2, true);
  bench.program.pool(in, weights, false, sums);
  bench.program.pool(in, weights, true, tops);
  bench.write(in, std::vector<float>{9, 9, 1, -2, 3, -4, 5, 6});
  bench.write(weights, std::vector<float>{0, 0.5f, 0.25f, 1});
  CHECK(bench.program.run({span_of(3, 3, {}, 1), span_of(1, 1, {}, 1, 1)}));
  CHECK(same_bits(bench.read(sums, 2), std::vector<float>{1.25f, -2, 5, 6}));
  CHECK(same_bits(bench.read(tops, 2), std::vector<float>{3, -2, 5, 6}));
}

TEST(an_index_outside_its_table_is_refused) {
  for (float index : {-1.0f, 2.0f}) {
    Workbench bench(portable(), 1);
    const View x = bench.buffer(3), indices = bench.buffer(1);
    bench.program.add_table_rows(x, indices, std::vector<float>(6), x);
    bench.write(indices, std::vector<float>{index});
    CHECK_REFUSED(bench.program.run({span_of(1, 1)}));
  }
}

}  // namespace
}  // namespace longstride::testing
