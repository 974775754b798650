// Choosing a few of a row's scores: experts, or clusters of tokens.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

namespace longstride {

// Leaves the indices of the `chosen` highest at the front of order[0, count), best first, with ties to the
// lower.
inline void choose_best(const float* scores, int count, int chosen, int* order) {
  const auto key = [&](int i) { return std::isnan(scores[i]) ? INFINITY : scores[i]; };  // NaN must show
  std::iota(order, order + count, 0);
  std::partial_sort(order, order + chosen, order + count,
                    [&](int a, int b) { return key(a) > key(b) || (key(a) == key(b) && a < b); });
}

}  // namespace longstride
