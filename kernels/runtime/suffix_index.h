// Finds where a text's ending has occurred before, and grows what followed into a tree of guesses.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

namespace longstride {

// Hash chains over the last 1, 2, 4 and 12 tokens at every position. Appending takes constant time, and
// so does a search, which looks at the latest few occurrences at each of those lengths.
class SuffixIndex {
 public:
  static constexpr int kLongestMatch = 64;
  static constexpr int32_t kEndOfText = -1;  // parts the texts in an index of several

  struct Match {
    const int32_t* next;  // what followed, up to `end`
    const int32_t* end;
    int length;
    int position;             // of `next`
    bool remembered = false;  // from another request
  };

  void extend(std::span<const int32_t> tokens);
  std::span<const int32_t> tokens() const { return tokens_; }

  // Earlier occurrences of the end of `text` that something follows, latest first. Valid until `extend`.
  std::vector<Match> matches(std::span<const int32_t> text) const;

 private:
  static constexpr std::array<int, 4> kOrders = {1, 2, 4, 12};
  using Links = std::array<int32_t, kOrders.size()>;  // positions; 0 is none

  size_t bucket(const int32_t* end, int order) const;
  void link(int position);

  std::vector<int32_t> tokens_;
  std::vector<Links> latest_;   // by bucket
  std::vector<Links> earlier_;  // by position
};

struct Guess {
  int32_t token;
  int parent;   // an earlier guess, or -1
  int feature;  // the kind of evidence for it: see below
};

// A feature is a mixed-radix number, in this order.
constexpr std::array<int, 9> kLengthSteps = {2, 3, 4, 5, 7, 10, 16, 32, 64};  // the longest match
constexpr std::array<float, 4> kShareSteps = {0.15f, 0.35f, 0.6f, 0.95f};     // its part of the vote
constexpr std::array<int, 2> kCountSteps = {2, 4};                            // matches that agree
constexpr int kSources = 3;  // prompt, output, another request
constexpr int kFeatures =
    (kLengthSteps.size() + 1) * (kShareSteps.size() + 1) * (kCountSteps.size() + 1) * kSources;

// The likeliest guesses after the index's own text, from it and from `history`, in order. A guess is right
// with odds[feature] if its parent is; those less likely than `floor` overall are left out.
std::vector<Guess> guess_continuations(const SuffixIndex& index, int prompt_length,
                                       std::span<const float> odds, int max_nodes, int max_depth, float floor,
                                       std::span<const SuffixIndex* const> history = {});

}  // namespace longstride
