// Our elementary functions against the C library's.
#include "runtime/exact_math.h"
#include "tests/harness.h"
#include "tests/inputs.h"

namespace longstride::testing {
namespace {

constexpr int kMathTrials = 20000;
constexpr double kMathTolerance = 1e-15;

// In [0, 1).
double unit(Random& random) { return double(random.bits() >> 11) * 0x1p-53; }

bool agrees(double got, double expected) {
  return within(kMathTolerance * std::abs(expected), got, expected);
}

TEST(exact_exp_matches_libm) {
  Random random(21);
  for (int i = 0; i < kMathTrials; ++i) {
    const double x = (2 * unit(random) - 1) * (i % 2 ? 700 : 2);
    describe("%a", x);
    CHECK(agrees(exact::exp(x), std::exp(x)));
  }
  CHECK(exact::exp(0) == 1 && std::isnan(exact::exp(NAN)));
  CHECK(exact::exp(-746) == 0 && exact::exp(-INFINITY) == 0);
  CHECK(exact::exp(710) == INFINITY && exact::exp(INFINITY) == INFINITY);
}

TEST(exact_log_matches_libm) {
  Random random(22);
  for (int i = 0; i < kMathTrials; ++i) {
    const double x = i % 2 ? std::ldexp(1 + unit(random), i / 2 % 2090 - 1070) : 0.5 + unit(random);
    describe("%a", x);
    CHECK(agrees(exact::log(x), std::log(x)));
  }
  CHECK(exact::log(1) == 0 && agrees(exact::log(1 + 0x1p-52), 0x1p-52));
}

TEST(exact_log_one_minus_is_accurate_near_zero_and_one) {
  Random random(23);
  for (int i = 0; i < kMathTrials; ++i) {
    const double small = std::ldexp(unit(random), -(i / 2 % 34)), x = i % 2 ? small : 1 - small;
    describe("%a", x);
    CHECK(agrees(exact::log_one_minus(x), std::log1p(-x)));
  }
  CHECK(exact::log_one_minus(0) == 0);
}

TEST(exact_rotation_matches_libm_up_to_its_largest_angle) {
  Random random(24);
  for (int i = 0; i < kMathTrials; ++i) {
    const double angle = std::ldexp(2 * unit(random) - 1, i % 32);
    describe("%a", angle);
    const auto [cosine, sine] = exact::rotation(angle);
    CHECK(within(kMathTolerance, cosine, std::cos(angle)) && within(kMathTolerance, sine, std::sin(angle)));
  }
  CHECK(exact::rotation(0).cosine == 1 && exact::rotation(0).sine == 0);
}

}  // namespace
}  // namespace longstride::testing
