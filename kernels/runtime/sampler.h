// Picks tokens and reports logprobs.
//
// A pick is the Gumbel-max of the logits, computed as the largest weight / -log(uniform). Each uniform is
// a function of (seed, sample, position, token), so a pick depends on nothing else that the engine does.
#pragma once

#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kernels.h"

namespace longstride {

// Applied in this order: bias, penalties, mask, temperature, top-k, top-p, min-p.
struct SamplerSettings {
  uint64_t seed = 0;
  uint32_t sample = 0;
  std::vector<std::pair<int32_t, float>> bias;
  float repetition_penalty = 1;  // on tokens of the prompt and the output
  float frequency_penalty = 0;   // on tokens of the output
  float presence_penalty = 0;    // likewise
  std::vector<int32_t> stop_tokens;
  int first_stop_position = 0;  // stop tokens cannot be picked for earlier positions
  float temperature = 1;
  int top_k = 0;  // 0 is off
  float top_p = 1;
  float min_p = 0;
};

class Sampler {
 public:
  static constexpr int32_t kNotFinite = -1;
  static constexpr int32_t kNothingAllowed = -2;

  Sampler(const Kernels& kernels, int vocabulary, SamplerSettings settings,
          const std::vector<int32_t>& prompt);

  // The token at `position`, or one of the two failures above. `mask` is empty, or has a set bit for each
  // allowed token, from the low bit of its first word.
  int32_t pick(std::span<const float> logits, int position, std::span<const int32_t> mask = {}) const;

  // For a drafter with logits of its own: the `count` best tokens, each with its logit plus the noise that
  // `pick` will give it at `position`. Penalties and filters are left out.
  std::vector<std::pair<int32_t, float>> contenders(std::span<const float> logits, int position,
                                                    int count) const;

  // Counts an emitted token towards the penalties.
  void accept(int32_t token);

 private:
  bool penalises() const;
  void adjust(float* logits, int position, std::span<const int32_t> mask) const;
  int32_t draw(const float* logits, float top, int position) const;

  const Kernels& kernels_;
  int vocabulary_;
  SamplerSettings settings_;
  std::unordered_map<int32_t, int> output_counts_;  // 0 for a token seen only in the prompt
};

struct Logprobs {
  float chosen;  // NaN if the logits are not finite
  std::vector<std::pair<int32_t, float>> top;
};

// The model's own logprob of `token`, and of the `top` likeliest tokens.
Logprobs logprobs(const Kernels& kernels, std::span<const float> logits, int32_t token, int top);

}  // namespace longstride
