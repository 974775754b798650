// How a mixture's router turns one row's scores into a choice of experts, and their weights.
#pragma once

#include <vector>

namespace longstride {

struct Routing {
  int chosen;
  std::vector<float> gains;        // one for each expert, by which its weight is multiplied last
  bool normalize = true;           // the weights of the chosen experts add up to one
  bool sigmoid = false;            // a weight is the sigmoid of its score, and not the softmax of all
  std::vector<float> biases = {};  // if any, they are added to the sigmoids, only to choose by

  int count() const { return int(gains.size()); }
  bool is_sound() const;
  // Writes the `chosen` experts, best first, and their weights. `order` and `keys` have room for count().
  void route(const float* scores, int* order, float* keys, int* experts, float* weights) const;
};

}  // namespace longstride
