// The passes over a vocabulary that the sampler is built from.
#include "tests/harness.h"
#include "tests/inputs.h"

namespace longstride::testing {
namespace {

constexpr int kVocabularies[] = {1, 3, 15, 16, 17, 63, 65, 131, 1023, 1025, 2500};

TEST_EACH_SET(maximum_finds_the_top_or_a_nan_in_any_place) {
  for (int n : {1, 3, 15, 16, 17, 63, 64, 65, 131}) {
    for (int at = 0; at < n; ++at) {
      describe("n = %d, at %d", n, at);
      std::vector<float> x(n, -7);
      for (float top : {-2.0f, INFINITY, NAN}) {
        x[at] = top;
        CHECK(same_bits(kernels.maximum(x.data(), n), top));
      }
      x.assign(n, -0.0f);
      x[at] = 0;
      CHECK(same_bits(kernels.maximum(x.data(), n), 0.0f));
    }
    CHECK(kernels.maximum(std::vector<float>(n, -INFINITY).data(), n) == -INFINITY);
  }
}

TEST_EACH_SET(find_at_least_matches_a_scan) {
  for (int n : {1, 3, 16, 17, 131}) {
    const std::vector<float> x = Random(n).floats(n);
    for (float threshold : {x[0], x[n - 1], 0.0f, -0.1f, 1.0f, -INFINITY, INFINITY}) {
      for (int from = 0; from <= n; ++from) {
        describe("n = %d, from %d, threshold %g", n, from, threshold);
        int expected = from;
        while (expected < n && x[expected] < threshold) ++expected;
        CHECK(kernels.find_at_least(x.data(), from, n, threshold) == expected);
      }
    }
  }
}

TEST_EACH_SET(the_vector_exponential_is_within_three_units_in_the_last_place) {
  std::vector<float> x = {0, -0x1p-149f, -1e-10f, -80, -80.00001f, -1e30f, -INFINITY};
  for (int i = 0; i < 50000; ++i) x.push_back(float(i) * -0.0017f);
  std::vector<float> got(x.size());
  kernels.weigh(x.data(), int(x.size()), 0, 1, got.data());
  CHECK(got[0] == 1);
  for (size_t i = 0; i < x.size(); ++i) {
    const double expected = std::exp(double(x[i]));
    CHECK(x[i] < -80 ? got[i] == 0 : within(std::ldexp(3, std::ilogb(expected) - 23), got[i], expected));
  }
}

TEST_EACH_SET(weights_and_their_sums_match_double_precision_and_equal_portable) {
  Random random(25);
  for (int n : kVocabularies) {
    for (float temperature : {0.3f, 1.0f, 5.0f}) {
      describe("n = %d, temperature %g", n, temperature);
      std::vector<float> logits = random.floats(n, 4), weights(n + 1, kUntouched), expected = weights;
      for (int i = 0; i < n; i += 3) logits[i] = std::round(logits[i]);  // ties
      const float top = *std::max_element(logits.begin(), logits.end());
      const double total = kernels.weigh(logits.data(), n, top, temperature, weights.data());
      CHECK(total == portable().weigh(logits.data(), n, top, temperature, expected.data()));
      CHECK(same_bits(weights, expected) && weights[n] == kUntouched);

      double sum = 0;
      for (int i = 0; i < n; ++i) {
        const double exponent = (double(logits[i]) - top) / temperature, weight = std::exp(exponent);
        CHECK(within((6 - 3 * exponent) * kRounding * weight, weights[i], weight));
        sum += weights[i];
      }
      CHECK(within(8 * kRounding * sum, total, sum));

      for (Rank rank : {Rank{logits[n / 6 * 3], n / 6 * 3}, {top, 0}, {0, n}, {-INFINITY, n}}) {
        double above = 0;
        for (int i = 0; i < n; ++i) {
          if (logits[i] > rank.logit || (logits[i] == rank.logit && i < rank.token)) above += weights[i];
        }
        const double got = kernels.weight_above(logits.data(), weights.data(), n, rank);
        CHECK(within(8 * kRounding * above, got, above));
        CHECK(got == portable().weight_above(logits.data(), weights.data(), n, rank));
      }
    }
  }
}

TEST_EACH_SET(a_long_tail_of_small_weights_is_not_lost) {
  constexpr int kTokens = 150000;
  std::vector<float> logits(kTokens, -18), weights(kTokens);
  logits[0] = 0;
  const double total = kernels.weigh(logits.data(), kTokens, 0, 1, weights.data());
  CHECK(within(2e-6, total, 1 + (kTokens - 1) * std::exp(-18.0)));
}

TEST_EACH_SET(find_contender_skips_losers_only) {
  constexpr float kFloor = -0.5f;
  Random random(26);
  for (int n : kVocabularies) {
    const std::vector<float> logits = random.floats(n);
    std::vector<float> weights(n);
    kernels.weigh(logits.data(), n, 2, 1, weights.data());
    const NoiseKey key{uint32_t(random.bits()), uint32_t(random.bits())};
    for (float best : {0.01f, 0.5f, 20.0f}) {
      describe("n = %d, best %g", n, best);
      const auto score = [&](int token) {
        return logits[token] < kFloor ? 0
                                      : weights[token] / ((noise_bits(uint32_t(token), key) + 0.5) * 0x1p-32);
      };
      for (int token = 0; token < n; ++token) {
        const int found = kernels.find_contender(logits.data(), weights.data(), token, n, kFloor, key, best);
        CHECK(found == portable().find_contender(logits.data(), weights.data(), token, n, kFloor, key, best));
        for (; token < found; ++token) CHECK(score(token) < best);
        CHECK(found == n || score(found) > 0.99 * best);
      }
    }
  }
}

}  // namespace
}  // namespace longstride::testing
