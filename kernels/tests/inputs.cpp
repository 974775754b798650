#include "tests/inputs.h"

#include <cmath>
#include <utility>

#include "layout.h"

namespace longstride::testing {

std::vector<float> Random::floats(size_t n, float scale) {
  std::vector<float> values(n);
  for (float& value : values) value = bell() * scale;
  return values;
}

std::vector<int32_t> Random::tokens(size_t n, int vocabulary) {
  std::vector<int32_t> values(n);
  for (int32_t& value : values) value = below(vocabulary);
  return values;
}

std::vector<int32_t> Random::permutation(int n) {
  std::vector<int32_t> values(n);
  for (int i = 0; i < n; ++i) {
    values[i] = i;
    std::swap(values[i], values[below(i + 1)]);
  }
  return values;
}

std::vector<int32_t> Random::tree(int nodes) {
  std::vector<int32_t> parents(nodes);
  // Recent parents make it deep as well as branched.
  for (int node = 0; node < nodes; ++node) parents[node] = node - 1 - below(node < 4 ? node + 1 : 4);
  return parents;
}

std::vector<int32_t> path_to(const std::vector<int32_t>& parents, int node) {
  std::vector<int32_t> path;
  for (; node >= 0; node = parents[node]) path.insert(path.begin(), node);
  return path;
}

std::vector<float> hard_activations() {
  Random random(1);
  std::vector<float> values;
  const auto add = [&](auto value_at) {
    for (float scale : {1.0f, -1.0f, 0.37f, -3e20f, 7e-20f}) {
      for (int i = 0; i < kGroup; ++i) values.push_back(scale * float(value_at(i)));
    }
  };
  for (int run : {1, 2, 4, 16, kGroup}) add([&](int i) { return i / run % 2 ? -1 : 1; });
  for (int run : {1, 2, 4, 16}) add([&](int i) { return i / run % 2; });
  for (int at = 0; at < kGroup; ++at) {
    add([&](int i) { return i == at ? 1000 : random.bell(); });
    add([&](int i) { return i / 2 == at / 2 ? (at % 2 && i % 2 ? -63.5 : 63.5) : 0; });
  }
  // An outlier in the other half sets the scale to 1, and eight values of one 16-bit sum all round up.
  for (int lane = 0; lane < 4; ++lane) {
    add([&](int i) {
      if (i / 16 != lane / 2) return i % 16 == 0 ? 127.0 : 0.0;
      return i / 2 % 2 != lane % 2 ? 0 : i % 16 == lane % 2 * 2 ? 29.51 : 31.51;
    });
  }
  for (int trial = 0; trial < 8; ++trial) {
    add([&](int) { return random.bell(); });
    add([&](int) { return std::abs(random.bell()); });
    add([&](int) { return 30.5 + random.below(3); });
  }
  for (float tiny : {0.0f, -0.0f, 0x1p-149f, -0x1p-127f, 0x1p-120f, 0x1p-96f, 0x1p-94f}) {
    values.insert(values.end(), kGroup, tiny);
  }
  return values;
}

}  // namespace longstride::testing
