// Seeded inputs that are the same on every platform, which <random>'s distributions are not.
// Draw once per statement: compilers evaluate arguments and operands in different orders.
#pragma once

#include <cstdint>
#include <vector>

namespace longstride::testing {

class Random {
 public:
  explicit Random(uint64_t seed) : state_(seed) {}

  // SplitMix64.
  uint64_t bits() {
    uint64_t x = state_ += 0x9E3779B97F4A7C15u;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
    return x ^ (x >> 31);
  }
  int below(int n) { return int(bits() % uint64_t(n)); }

  // Bell-shaped, with deviation 0.58, inside (-2, 2).
  float bell() {
    const uint64_t x = bits();
    const int sum = int((x & 0xFFFF) + (x >> 16 & 0xFFFF) + (x >> 32 & 0xFFFF) + (x >> 48));
    return float(sum - 2 * 0xFFFF) / 65537.0f;
  }

  std::vector<float> floats(size_t n, float scale = 1);
  std::vector<int32_t> tokens(size_t n, int vocabulary);
  std::vector<int32_t> permutation(int n);
  // The parents of a draft tree: each an earlier node, or -1.
  std::vector<int32_t> tree(int nodes);

 private:
  uint64_t state_;
};

// The nodes from a tree's first level down to `node`.
std::vector<int32_t> path_to(const std::vector<int32_t>& parents, int node);

// Finite activations, in whole groups, that press on each bound of the quantiser.
std::vector<float> hard_activations();

}  // namespace longstride::testing
