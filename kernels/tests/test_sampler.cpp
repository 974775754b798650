// The sampler against a reference that sorts the whole vocabulary.
#include "runtime/sampler.h"
#include "tests/harness.h"
#include "tests/inputs.h"

namespace longstride::testing {
namespace {

std::vector<int32_t> ranked(const std::vector<float>& logits) {
  std::vector<int32_t> order(logits.size());
  for (size_t token = 0; token < order.size(); ++token) order[token] = int32_t(token);
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return logits[a] > logits[b]; });
  return order;
}

// The tokens that top-k, then top-p, then min-p leave, best first.
std::vector<int32_t> survivors(const std::vector<float>& logits, const SamplerSettings& settings) {
  std::vector<int32_t> order = ranked(logits);
  if (settings.top_k > 0) order.resize(std::min<size_t>(order.size(), settings.top_k));
  const auto weight = [&](int32_t token) {
    return std::exp((double(logits[token]) - logits[order[0]]) / settings.temperature);
  };
  double total = 0, above = weight(order[0]);
  for (int32_t token : order) total += weight(token);
  size_t kept = 1;
  while (kept < order.size() && (settings.top_p >= 1 || above < settings.top_p * total) &&
         weight(order[kept]) >= settings.min_p) {
    above += weight(order[kept++]);
  }
  order.resize(kept);
  return order;
}

// Restated here because it is part of the answer: a seed must give the same text in the next release.
NoiseKey reference_key(const SamplerSettings& settings, int position) {
  constexpr uint64_t kStride = 0x9E3779B97F4A7C15u;  // which Random adds before it scrambles
  const uint64_t counter = uint64_t{settings.sample} << 32 | uint32_t(position);
  const uint64_t key =
      Random(Random(settings.seed).bits() + Random(counter - kStride).bits() - kStride).bits();
  return {uint32_t(key), uint32_t(key >> 32)};
}

int32_t gumbel_max(const std::vector<float>& logits, const std::vector<int32_t>& tokens,
                   const SamplerSettings& settings, int position) {
  const NoiseKey key = reference_key(settings, position);
  int32_t winner = -1;
  double best = -INFINITY;
  for (int32_t token : tokens) {
    const double uniform = (noise_bits(uint32_t(token), key) + 0.5) * 0x1p-32;
    const double score = double(logits[token]) / settings.temperature - std::log(-std::log1p(-uniform));
    if (score > best) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

TEST_EACH_SET(picks_equal_the_gumbel_max_of_the_sorted_survivors) {
  const SamplerSettings filters[] = {
      {.temperature = 1},
      {.temperature = 0.05f},
      {.temperature = 2, .top_k = 2},
      {.temperature = 1, .top_k = 40},
      {.temperature = 1, .top_k = 5000},
      {.temperature = 0.8f, .top_p = 0.9f},
      {.temperature = 3, .top_p = 0.21f},
      {.temperature = 1, .top_p = 1e-9f},
      {.temperature = 1.5f, .min_p = 0.2f},
      {.temperature = 2, .top_k = 20, .top_p = 0.61f},
      {.temperature = 2, .top_k = 50, .top_p = 0.83f, .min_p = 0.45f},
  };
  Random random(27);
  int outsiders = 0, filtered = 0;
  for (int n : {1, 2, 37, 1100}) {
    for (bool ties : {false, true}) {
      for (SamplerSettings settings : filters) {
        settings.seed = random.bits();
        settings.sample = random.below(3);
        std::vector<float> logits = random.floats(n, 4);
        for (float& logit : logits) logit = ties ? std::round(logit) : logit;
        const std::vector<int32_t> allowed = survivors(logits, settings), all = ranked(logits);
        const Sampler sampler(kernels, n, settings, {});
        for (int position = 0; position < 24; ++position) {
          describe("n = %d, ties %d, temperature %g, top-k %d, top-p %g, min-p %g, position %d", n, ties,
                   settings.temperature, settings.top_k, settings.top_p, settings.min_p, position);
          const int32_t pick = sampler.pick(logits, position);
          CHECK(pick == gumbel_max(logits, allowed, settings, position));
          outsiders += pick != all[0];
          filtered += n < 100 && pick != gumbel_max(logits, all, settings, position);
        }
      }
    }
  }
  CHECK(outsiders > 500 && filtered > 100);
}

TEST_EACH_SET(filters_cut_a_run_of_ties_at_the_lower_ids) {
  const std::vector<float> logits(8, 1.5f);
  const std::pair<SamplerSettings, unsigned> cases[] = {
      {{.temperature = 0}, 0b1}, {{.temperature = 1e-38f}, 0b1},     {{.top_k = 1}, 0b1},
      {{.top_k = 3}, 0b111},     {{.top_p = 0.5f}, 0b1111},          {{.top_p = 0.51f}, 0b11111},
      {{.min_p = 1}, 0xFF},      {{.top_k = 4, .top_p = 0.5f}, 0b11}};
  for (const auto& [settings, expected] : cases) {
    const Sampler sampler(kernels, 8, settings, {});
    unsigned picked = 0;
    for (int position = 0; position < 200; ++position) picked |= 1u << sampler.pick(logits, position);
    describe("picked %x, expected %x", picked, expected);
    CHECK(picked == expected);
  }
}

TEST(picks_follow_the_softmax_along_seeds_samples_and_positions) {
  constexpr int kTokens = 101, kDraws = 10000;
  constexpr double kLimit = 162;  // chi-square with 100 degrees of freedom exceeds this once in 10,000
  const std::vector<float> logits = Random(28).floats(kTokens);
  double total = 0;
  for (float logit : logits) total += std::exp(logit / 0.7);
  for (int axis = 0; axis < 3; ++axis) {
    std::vector<int> counts(kTokens);
    for (uint32_t draw = 0; draw < kDraws; ++draw) {
      const SamplerSettings settings{
          .seed = axis == 0 ? draw : 1, .sample = axis == 1 ? draw : 0, .temperature = 0.7f};
      ++counts.at(Sampler(*instruction_sets()[0], kTokens, settings, {}).pick(logits, axis == 2 ? draw : 0));
    }
    double chi_square = 0;
    for (int token = 0; token < kTokens; ++token) {
      const double expected = kDraws * std::exp(logits[token] / 0.7) / total;
      chi_square += std::pow(counts[token] - expected, 2) / expected;
    }
    describe("axis %d, chi-square %g", axis, chi_square);
    CHECK(chi_square < kLimit);
  }
}

TEST_EACH_SET(bias_penalties_stop_tokens_and_the_mask_apply_in_order) {
  constexpr int kTokens = 70;
  const SamplerSettings settings{.seed = 5,
                                 .bias = {{3, 4.0f}, {69, 2.5f}, {9, -INFINITY}},
                                 .repetition_penalty = 1.7f,
                                 .frequency_penalty = 0.2f,
                                 .presence_penalty = 0.6f,
                                 .stop_tokens = {69, 0},
                                 .first_stop_position = 100,
                                 .temperature = 0.6f,
                                 .top_p = 0.9f};
  Random random(29);
  const std::vector<int32_t> prompt = {3, 4, 4, 20, 21, 22, 68};
  Sampler sampler(kernels, kTokens, settings, prompt);
  std::vector<int> counts(kTokens);
  for (int position = 0; position < 200; ++position) {
    describe("position %d", position);
    const std::vector<float> logits = random.floats(kTokens, 3);
    std::vector<int32_t> mask;
    if (position % 2) mask = {int32_t(random.bits()), position % 3 ? -1 : 0, int32_t(random.bits())};

    std::vector<float> adjusted = logits;
    for (auto [token, bias] : settings.bias) adjusted[token] += bias;
    for (int token = 0; token < kTokens; ++token) {
      float& logit = adjusted[token];
      if (counts[token] || std::count(prompt.begin(), prompt.end(), token))
        logit *= logit > 0 ? 1 / 1.7f : 1.7f;
      if (counts[token]) logit -= 0.2f * float(counts[token]) + 0.6f;
      if (position < 100 && (token == 69 || token == 0)) logit = -INFINITY;
      if (!mask.empty() && !(mask[token / 32] >> token % 32 & 1)) logit = -INFINITY;
    }
    const int32_t pick = sampler.pick(logits, position, mask);
    CHECK(pick == gumbel_max(adjusted, survivors(adjusted, settings), settings, position));
    sampler.accept(pick);
    ++counts[pick];
  }
  CHECK(counts[69] > 0);
}

TEST_EACH_SET(a_pick_reports_logits_that_are_not_finite_and_an_empty_mask) {
  for (float temperature : {0.0f, 1.0f}) {
    const Sampler sampler(kernels, 3, {.temperature = temperature}, {});
    CHECK(sampler.pick(std::vector<float>{1, 2, NAN}, 0) == Sampler::kNotFinite);
    CHECK(sampler.pick(std::vector<float>{1, INFINITY, 2}, 0) == Sampler::kNotFinite);
    CHECK(sampler.pick(std::vector<float>{-INFINITY, -1e30f, -INFINITY}, 0) == 1);
    CHECK(sampler.pick(std::vector<float>{1, 2, 3}, 0, std::vector<int32_t>{~0b111}) ==
          Sampler::kNothingAllowed);
  }
  CHECK(std::isnan(logprobs(kernels, std::vector<float>{1, NAN}, 0, 1).chosen));
}

TEST_EACH_SET(logprobs_match_a_sorted_log_softmax) {
  Random random(30);
  for (int n : {1, 5, 33, 3001}) {
    std::vector<float> logits = random.floats(n, 8);
    for (int i = 0; i < n; i += 2) logits[i] = std::round(logits[i]);  // ties
    double total = 0;
    for (double logit : logits) total += std::exp(logit);
    const std::vector<int32_t> order = ranked(logits);
    for (int top : {0, 1, 20}) {
      describe("n = %d, top %d", n, top);
      const Logprobs got = logprobs(kernels, logits, n / 2, top);
      CHECK(within(2e-6, got.chosen, logits[n / 2] - std::log(total)));
      CHECK(int(got.top.size()) == std::min(top, n));
      for (size_t i = 0; i < got.top.size(); ++i) {
        CHECK(got.top[i].first == order[i] &&
              within(2e-6, got.top[i].second, logits[order[i]] - std::log(total)));
      }
    }
  }
}

}  // namespace
}  // namespace longstride::testing
