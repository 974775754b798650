#include "runtime/exact_math.h"

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace longstride::exact {
namespace {

// The high parts end in zeros, so that their product with a whole number is exact.
constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;
constexpr double kHalfPi[] = {0x1.921fbp0, 0x1.5110bp-22, 0x1.18469898cc517p-44};

// log((1 + s) / (1 - s)) for |s| < 0.18.
double log_ratio(double s) {
  double series = 0;
#pragma GCC unroll 16
  for (int n = 21; n >= 1; n -= 2) series = series * (s * s) + 1.0 / n;
  return 2 * s * series;
}

}  // namespace

double exp(double x) {
  if (std::isnan(x)) return x;
  x = std::clamp(x, -800.0, 800.0);
  const double doublings = std::round(x / (kLn2High + kLn2Low));
  const double rest = x - doublings * kLn2High - doublings * kLn2Low;
  double series = 1;
  for (int n = 14; n >= 1; --n) series = 1 + series * rest / n;
  return std::ldexp(series, int(doublings));
}

double log(double x) {
  int exponent;
  double fraction = std::frexp(x, &exponent);
  if (fraction < 0.7071) {
    fraction *= 2;
    --exponent;
  }
  return exponent * kLn2High + (log_ratio((fraction - 1) / (fraction + 1)) + exponent * kLn2Low);
}

double log_one_minus(double x) { return x < 0.25 ? log_ratio(-x / (2 - x)) : log(1 - x); }

Rotation rotation(double angle) {
  const double quarters = std::round(angle / (kHalfPi[0] + kHalfPi[1] + kHalfPi[2]));
  for (double part : kHalfPi) angle -= quarters * part;
  double cosine = 1, sine = 1;
#pragma GCC unroll 16
  for (int n = 16; n >= 2; n -= 2) {
    cosine = 1 - cosine * (angle * angle * (1.0 / (n * (n - 1))));
    sine = 1 - sine * (angle * angle * (1.0 / (n * (n + 1))));
  }
  sine *= angle;
  switch (int64_t(quarters) & 3) {
    case 0:
      return {cosine, sine};
    case 1:
      return {-sine, cosine};
    case 2:
      return {-cosine, -sine};
    default:
      return {sine, -cosine};
  }
}

}  // namespace longstride::exact
