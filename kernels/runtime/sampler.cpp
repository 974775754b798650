#include "runtime/sampler.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "runtime/exact_math.h"
#include "runtime/isa.h"
#include "runtime/require.h"

namespace longstride {
namespace {

bool outranks(Rank a, Rank b) { return a.logit > b.logit || (a.logit == b.logit && a.token < b.token); }

// The `count` best tokens, best first.
std::vector<Rank> best_tokens(const Kernels& kernels, const float* logits, int n, int count) {
  std::vector<Rank> heap;  // the worst kept token is in front
  count = std::min(count, n);
  if (count == 0) return heap;
  for (int token = 0; token < count; ++token) heap.push_back({logits[token], token});
  std::make_heap(heap.begin(), heap.end(), outranks);
  for (int token = count; (token = kernels.find_at_least(logits, token, n, heap[0].logit)) < n; ++token) {
    if (logits[token] == heap[0].logit) continue;
    std::pop_heap(heap.begin(), heap.end(), outranks);
    heap.back() = {logits[token], token};
    std::push_heap(heap.begin(), heap.end(), outranks);
  }
  std::sort_heap(heap.begin(), heap.end(), outranks);
  return heap;
}

// Vocabulary-sized scratch, shared by a thread's samplers so that it stays in cache.
enum Scratch { kAdjusted, kWeights };
float* scratch(Scratch which, size_t n) {
  thread_local std::vector<float> buffers[2];
  if (buffers[which].size() < n) buffers[which].resize(n);
  return buffers[which].data();
}

uint64_t scramble(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
  return x ^ (x >> 31);
}

NoiseKey noise_key(uint64_t seed, uint32_t sample, int position) {
  const uint64_t counter = uint64_t{sample} << 32 | uint32_t(position);
  const uint64_t key = scramble(scramble(seed + 0x9E3779B97F4A7C15u) + scramble(counter));
  return {uint32_t(key), uint32_t(key >> 32)};
}

// -log(1 - u) for a uniform u strictly inside (0, 1). It is at least u, which `find_contender` relies on.
double exponential_noise(NoiseKey key, int32_t token) {
  return -exact::log_one_minus((noise_bits(uint32_t(token), key) + 0.5) * 0x1p-32);
}

}  // namespace

Sampler::Sampler(const Kernels& kernels, int vocabulary, SamplerSettings settings,
                 const std::vector<int32_t>& prompt)
    : kernels_(kernels), vocabulary_(vocabulary), settings_(std::move(settings)) {
  const auto check = [&](int32_t token) {
    require(token >= 0 && token < vocabulary, "a token id is outside the vocabulary");
  };
  require(vocabulary > 0 && settings_.temperature >= 0 && settings_.top_k >= 0, "a setting is out of range");
  for (auto [token, bias] : settings_.bias) check(token);
  for (int32_t token : settings_.stop_tokens) check(token);
  if (settings_.repetition_penalty == 1) return;
  for (int32_t token : prompt) {
    check(token);
    output_counts_[token] = 0;
  }
}

bool Sampler::penalises() const {
  return settings_.repetition_penalty != 1 || settings_.frequency_penalty != 0 ||
         settings_.presence_penalty != 0;
}

void Sampler::accept(int32_t token) {
  require(token >= 0 && token < vocabulary_, "a token id is outside the vocabulary");
  if (penalises()) ++output_counts_[token];
}

void Sampler::adjust(float* logits, int position, std::span<const int32_t> mask) const {
  for (auto [token, bias] : settings_.bias) logits[token] += bias;
  for (auto [token, count] : output_counts_) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / settings_.repetition_penalty : logit * settings_.repetition_penalty;
    if (count > 0) logit -= float(count) * settings_.frequency_penalty + settings_.presence_penalty;
    logit = std::min(logit, FLT_MAX);
  }
  if (position < settings_.first_stop_position) {
    for (int32_t token : settings_.stop_tokens) logits[token] = -INFINITY;
  }
  for (size_t word = 0; word < mask.size(); ++word) {
    float* run = logits + word * 32;
    const int count = std::min(32, vocabulary_ - int(word) * 32);
    if (mask[word] == 0) {
      std::fill_n(run, count, -INFINITY);
      continue;
    }
    for (uint32_t barred = ~uint32_t(mask[word]); barred != 0; barred &= barred - 1) {
      if (const int bit = __builtin_ctz(barred); bit < count) run[bit] = -INFINITY;
    }
  }
}

int32_t Sampler::pick(std::span<const float> given, int position, std::span<const int32_t> mask) const {
  require(given.size() == size_t(vocabulary_), "the logits do not match the vocabulary");
  require(mask.empty() || mask.size() == ceil_div<size_t>(given.size(), 32),
          "the mask does not match the vocabulary");
  const StandardFloats floats;
  const float* logits = given.data();
  float top = kernels_.maximum(logits, vocabulary_);
  if (!std::isfinite(top)) return kNotFinite;
  if (!settings_.bias.empty() || !output_counts_.empty() || !mask.empty() ||
      position < settings_.first_stop_position) {
    float* adjusted = scratch(kAdjusted, given.size());
    std::copy(given.begin(), given.end(), adjusted);
    adjust(adjusted, position, mask);
    logits = adjusted;
    top = kernels_.maximum(logits, vocabulary_);
    if (!std::isfinite(top)) return top < 0 ? kNothingAllowed : kNotFinite;
  }
  // Below this temperature its reciprocal overflows, and no draw differs from the best token anyway.
  if (settings_.temperature < 1e-30f || settings_.top_k == 1)
    return kernels_.find_at_least(logits, 0, vocabulary_, top);
  return draw(logits, top, position);
}

// Top-p needs no sort. Draw among all tokens; if the winner is outside the nucleus, so is everything
// ranked below it, so draw again, with the same noise, among those above.
int32_t Sampler::draw(const float* logits, float top, int position) const {
  const int n = vocabulary_;
  float* weights = scratch(kWeights, n);
  double total = kernels_.weigh(logits, n, top, settings_.temperature, weights);
  Rank cutoff{-INFINITY, n};  // the best token that is ruled out
  if (settings_.top_k > 0 && settings_.top_k < n) {
    cutoff = best_tokens(kernels_, logits, n, settings_.top_k + 1).back();
    if (settings_.top_p < 1) total = kernels_.weight_above(logits, weights, n, cutoff);
  }

  const NoiseKey key = noise_key(settings_.seed, settings_.sample, position);
  const int32_t favourite = kernels_.find_at_least(logits, 0, n, top);
  while (true) {
    int32_t winner = favourite;
    double best = weights[favourite] / exponential_noise(key, favourite);
    for (int token = 0;
         (token = kernels_.find_contender(logits, weights, token, n, cutoff.logit, key, float(best))) < n;
         ++token) {
      if (weights[token] < settings_.min_p || !outranks({logits[token], token}, cutoff)) continue;
      const double score = weights[token] / exponential_noise(key, token);
      if (score > best || (score == best && token < winner)) {
        best = score;
        winner = token;
      }
    }
    if (winner == favourite || settings_.top_p >= 1) return winner;
    cutoff = {logits[winner], winner};
    if (kernels_.weight_above(logits, weights, n, cutoff) < settings_.top_p * total) return winner;
  }
}

std::vector<std::pair<int32_t, float>> Sampler::contenders(std::span<const float> logits, int position,
                                                           int count) const {
  require(count >= 0, "a count is negative");
  const NoiseKey key = noise_key(settings_.seed, settings_.sample, position);
  const float temperature = settings_.top_k == 1 ? 0 : settings_.temperature;
  std::vector<std::pair<int32_t, float>> found;
  for (Rank rank : best_tokens(kernels_, logits.data(), std::min(int(logits.size()), vocabulary_), count)) {
    const float gumbel = temperature > 0 ? -float(exact::log(exponential_noise(key, rank.token))) : 0;
    if (std::isfinite(rank.logit)) found.emplace_back(rank.token, rank.logit + temperature * gumbel);
  }
  return found;
}

Logprobs logprobs(const Kernels& kernels, std::span<const float> logits, int32_t token, int top) {
  const int n = int(logits.size());
  require(token >= 0 && token < n && top >= 0, "a token id is outside the vocabulary");
  const StandardFloats floats;
  const float largest = kernels.maximum(logits.data(), n);
  if (!std::isfinite(largest)) return {NAN, {}};
  const double log_total = exact::log(kernels.weigh(logits.data(), n, largest, 1, scratch(kWeights, n)));
  const auto logprob = [&](float logit) { return float(double(logit) - largest - log_total); };
  Logprobs result{logprob(logits[token]), {}};
  for (Rank rank : best_tokens(kernels, logits.data(), n, top)) {
    result.top.emplace_back(rank.token, logprob(rank.logit));
  }
  return result;
}

}  // namespace longstride
