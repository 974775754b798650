#include "runtime/routing.h"

#include "runtime/best.h"
#include "runtime/exact_math.h"

namespace longstride {

bool Routing::is_sound() const {
  return chosen >= 1 && chosen <= count() && (biases.empty() || (sigmoid && biases.size() == gains.size()));
}

void Routing::route(const float* scores, int* order, float* keys, int* experts, float* weights) const {
  const auto logistic = [&](int expert) { return 1 / (1 + exact::exp(-double(scores[expert]))); };
  for (int expert = 0; expert < int(biases.size()); ++expert)
    keys[expert] = float(logistic(expert)) + biases[expert];
  choose_best(biases.empty() ? scores : keys, count(), chosen, order);

  const auto weight = [&](int expert) {
    return sigmoid ? logistic(expert) : exact::exp(double(scores[expert]) - scores[order[0]]);
  };
  double total = 0;
  if (normalize) {
    for (int rank = 0; rank < chosen; ++rank) total += weight(order[rank]);
    if (sigmoid) total += 1e-6;  // as in training, since all the sigmoids may be zero
  } else if (sigmoid) {
    total = 1;
  } else {
    for (int expert = 0; expert < count(); ++expert) total += weight(expert);
  }
  for (int rank = 0; rank < chosen; ++rank) {
    experts[rank] = order[rank];
    weights[rank] = float(weight(order[rank]) / total) * gains[order[rank]];
  }
}

}  // namespace longstride
