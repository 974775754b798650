// Norms, rotations and the elementwise ops.
#include "runtime/program.h"
#include "tests/harness.h"
#include "tests/inputs.h"
#include "tests/reference_half.h"

namespace longstride::testing {
namespace {

constexpr int kWidths[] = {1, 3, 4, 7, 8, 15, 16, 17, 31, 33, 64, 100, 577};

// Runs op(kernels, x, out), and checks that it stays inside `out`, works in place, and equals portable.
template <class Op>
std::vector<float> checked_output(const Kernels& kernels, const std::vector<float>& x, Op op) {
  std::vector<float> out(x.size() + 1, kUntouched), in_place = x, expected(x.size());
  op(kernels, x.data(), out.data());
  CHECK(out.back() == kUntouched);
  out.pop_back();
  op(kernels, in_place.data(), in_place.data());
  op(portable(), x.data(), expected.data());
  CHECK(same_bits(out, in_place) && same_bits(out, expected));
  return out;
}

TEST_EACH_SET(rms_norm_matches_double_precision) {
  constexpr float kEpsilon = 1e-5f;
  Random random(14);
  for (int n : kWidths) {
    for (float scale : {1.0f, 1e4f, 3e-3f, 0.0f}) {
      describe("n = %d, scale %g", n, scale);
      const std::vector<float> x = random.floats(n, scale), weight = random.floats(n);
      const auto got = checked_output(kernels, x, [&](const Kernels& set, const float* in, float* out) {
        set.rms_norm(in, weight.data(), n, kEpsilon, out);
      });
      double squares = 0;
      for (double value : x) squares += value * value;
      for (int i = 0; i < n; ++i) {
        const double expected = x[i] / std::sqrt(squares / n + kEpsilon) * weight[i];
        CHECK(within(8 * kRounding * std::abs(expected), got[i], expected));
      }
    }
  }
}

TEST_EACH_SET(rotate_matches_double_precision) {
  Random random(15);
  for (int half : kWidths) {
    describe("n = %d", 2 * half);
    const std::vector<float> x = random.floats(2 * half), rotation = random.floats(2 * half, 0.5f);
    const auto got = checked_output(kernels, x, [&](const Kernels& set, const float* in, float* out) {
      set.rotate(in, rotation.data(), 2 * half, out);
    });
    for (int i = 0; i < half; ++i) {
      const double a = x[i], b = x[half + i], cosine = rotation[i], sine = rotation[half + i];
      const double tolerance = 2 * kRounding * (std::abs(a) + std::abs(b));
      CHECK(within(tolerance, got[i], a * cosine - b * sine));
      CHECK(within(tolerance, got[half + i], b * cosine + a * sine));
    }
  }
}

TEST(rotation_tables_hold_each_rows_position) {
  constexpr int kChain = 100000;
  const std::vector<float> frequencies = {1, 0.3f, 1e-3f, 2e-6f, 0};
  Program program(std::make_shared<Runtime>(portable(), 2),
                  std::make_shared<KvStore>(std::vector<KvShape>{{1, 2}}, 1), 5, 1);
  const View table{program.add_buffer(10, false), 0, 10};
  program.rotations(frequencies, 1.25f, table);
  CHECK(program.run({{{0}, 1, {}, {0}, 0},
                     {{0, 0, 0, 0}, kChain, {-1, -1, 1}, std::vector<int32_t>(kChain / kPageSlots + 1), 0}}));
  const int positions[] = {0, kChain - 1, kChain, kChain, kChain + 1};
  for (int row = 0; row < 5; ++row) {
    for (int i = 0; i < 5; ++i) {
      const double angle = float(positions[row]) * frequencies[i];
      CHECK(within(3 * kRounding, program.rows_of(table)[row][i], 1.25 * std::cos(angle)));
      CHECK(within(3 * kRounding, program.rows_of(table)[row][5 + i], 1.25 * std::sin(angle)));
    }
  }
}

TEST_EACH_SET(add_is_exact) {
  Random random(16);
  for (int n : kWidths) {
    describe("n = %d", n);
    const std::vector<float> a = random.floats(n), b = random.floats(n);
    const auto got = checked_output(
        kernels, a, [&](const Kernels& set, const float* in, float* out) { set.add(in, b.data(), n, out); });
    for (int i = 0; i < n; ++i) CHECK(same_bits(got[i], a[i] + b[i]));
  }
}

// Checks that `gated` is function(gate) * up, within `roundings` of it and `slack` beside.
void check_gate(const Kernels& kernels, decltype(Kernels::swiglu) Kernels::* gated,
                double (*function)(double), double roundings, double slack) {
  Random random(17);
  for (int n : kWidths) {
    for (float scale : {1.0f, 10.0f, 100.0f, 1e30f, 1e-40f, 0.0f}) {
      describe("n = %d, scale %g", n, scale);
      const std::vector<float> gate = random.floats(n, scale), up = random.floats(n);
      const auto got = checked_output(kernels, gate, [&](const Kernels& set, const float* in, float* out) {
        (set.*gated)(in, up.data(), n, out);
      });
      for (int i = 0; i < n; ++i) {
        const double expected = function(gate[i]) * up[i];
        CHECK(within(roundings * kRounding * std::abs(expected) + slack, got[i], expected));
      }
    }
  }
}

TEST_EACH_SET(swiglu_matches_double_precision) {
  // e^-80 counts as 0.
  check_gate(kernels, &Kernels::swiglu, [](double x) { return x / (1 + std::exp(-x)); }, 10, 1e-32);
}

TEST_EACH_SET(sigmoid_gate_matches_double_precision) {
  check_gate(kernels, &Kernels::sigmoid_gate, [](double x) { return 1 / (1 + std::exp(-x)); }, 10, 1e-32);
}

TEST_EACH_SET(a_product_is_rounded_once) {
  check_gate(kernels, &Kernels::multiply, [](double x) { return x; }, 1, 1e-44);
}

TEST_EACH_SET(clamped_swiglu_matches_double_precision) {
  Random random(90);
  for (int n : kWidths) {
    describe("n = %d", n);
    const std::vector<float> gate = random.floats(n, 12), up = random.floats(n, 12);
    const auto got = checked_output(kernels, gate, [&](const Kernels& set, const float* in, float* out) {
      set.clamped_swiglu(in, up.data(), n, out);
    });
    for (int i = 0; i < n; ++i) {
      const double x = std::min(gate[i], 7.0f), y = std::clamp(up[i], -7.0f, 7.0f);
      CHECK(within(3e-5, got[i], x / (1 + std::exp(-1.702 * x)) * (y + 1)));
    }
  }
}

TEST_EACH_SET(geglu_matches_double_precision) {
  const auto gelu = [](double x) {
    return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
  };
  check_gate(kernels, &Kernels::geglu, gelu, 10, 5e-8);  // far below zero, the cube's rounding is magnified
}

TEST_EACH_SET(scale_is_exact_and_soft_cap_matches_double_precision) {
  constexpr float kCap = 30;
  Random random(65);
  for (int n : kWidths) {
    for (float scale : {1.0f, 40.0f, 1e30f, 1e-40f, 0.0f}) {
      describe("n = %d, scale %g", n, scale);
      const std::vector<float> x = random.floats(n, scale);
      const auto scaled = checked_output(
          kernels, x, [&](const Kernels& set, const float* in, float* out) { set.scale(in, -0.3f, n, out); });
      const auto capped = checked_output(kernels, x, [&](const Kernels& set, const float* in, float* out) {
        set.soft_cap(in, kCap, n, out);
      });
      for (int i = 0; i < n; ++i) {
        CHECK(same_bits(scaled[i], x[i] * -0.3f));
        CHECK(within(6 * kRounding * kCap, capped[i], kCap * std::tanh(double(x[i]) / kCap)));
        CHECK(std::abs(capped[i]) <= kCap);
      }
    }
  }
}

TEST_EACH_SET(halves_round_to_nearest_and_saturate) {
  Random random(66);
  for (int n : kWidths) {
    for (float scale : {1.0f, 1e5f, 1e-6f, INFINITY}) {
      describe("n = %d, scale %g", n, scale);
      const std::vector<float> x = random.floats(n, scale);
      const auto got = checked_output(kernels, x, [&](const Kernels& set, const float* in, float* out) {
        std::vector<Half> halves(round_up(n, kPanel));
        set.to_halves(in, n, halves.data());
        set.from_halves(halves.data(), n, out);
      });
      for (int i = 0; i < n; ++i)
        CHECK(same_bits(got[i], from_half(to_half(std::clamp(x[i], -65504.0f, 65504.0f)))));
    }
  }
}

TEST_EACH_SET(nan_survives_the_rowwise_ops) {
  const std::vector<float> ones(19, 1);
  std::vector<float> x = ones, out(19);
  x[17] = NAN;
  for (auto gated :
       {kernels.swiglu, kernels.geglu, kernels.sigmoid_gate, kernels.clamped_swiglu, kernels.multiply}) {
    gated(x.data(), ones.data(), 19, out.data());
    CHECK(std::isnan(out[17]) && std::isfinite(out[16]) && std::isfinite(out[18]));
  }
  x[3] = -INFINITY;  // a cap must not hide an overflow
  kernels.soft_cap(x.data(), 30, 19, out.data());
  CHECK(std::isnan(out[17]) && std::isnan(out[3]) && std::isfinite(out[16]));
  kernels.rms_norm(x.data(), ones.data(), 19, 1e-5f, out.data());
  for (float value : out) CHECK(std::isnan(value));
}

}  // namespace
}  // namespace longstride::testing
