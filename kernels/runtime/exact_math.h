// Elementary functions from IEEE arithmetic alone, since libm's last bit varies from machine to machine.
// Each is good to about 1e-15.
#pragma once

namespace longstride::exact {

double exp(double x);
double log(double x);            // x > 0
double log_one_minus(double x);  // log(1 - x) for x in [0, 1), accurate near 0

struct Rotation {
  double cosine;
  double sine;
};
Rotation rotation(double angle);  // |angle| < 2^31

}  // namespace longstride::exact
