#include "runtime/suffix_index.h"

#include <algorithm>
#include <bit>

#include "runtime/require.h"

namespace longstride {
namespace {

using Match = SuffixIndex::Match;

template <class Steps, class T>
int digit(int higher_digits, const Steps& steps, T value) {
  const int step = int(std::upper_bound(steps.begin(), steps.end(), value) - steps.begin());
  return higher_digits * int(steps.size() + 1) + step;
}

// At equal length, what this request has said counts for more than what others did.
float vote(const Match& match) { return float(match.length * match.length) * (match.remembered ? 0.25f : 1); }

struct Branch {
  Guess guess;
  int depth;
  float chance;
  std::vector<Match> matches;  // those that agree with it, moved past its token
};

// Splits the matches of `from`, which is guess number `parent`, by their next token.
void add_branches(const Branch& from, int parent, int prompt_length, std::span<const float> odds,
                  std::vector<Branch>& open) {
  const size_t first = open.size();
  float all_votes = 0;
  for (const Match& match : from.matches) {
    if (match.next == match.end || *match.next == SuffixIndex::kEndOfText) continue;
    auto branch = std::find_if(open.begin() + first, open.end(),
                               [&](const Branch& other) { return other.guess.token == *match.next; });
    if (branch == open.end())
      branch = open.insert(open.end(), {{*match.next, parent, 0}, from.depth + 1, 0, {}});
    branch->matches.push_back(match);
    all_votes += vote(match);
  }
  for (Branch& branch : std::span(open).subspan(first)) {
    Match longest = branch.matches[0];
    float votes = 0;
    for (Match& match : branch.matches) {
      if (match.length > longest.length) longest = match;
      votes += vote(match);
      ++match.next;
      ++match.position;
      match.length = std::min(match.length + 1, SuffixIndex::kLongestMatch);
    }
    int feature = digit(0, kLengthSteps, longest.length);
    feature = digit(feature, kShareSteps, votes / all_votes);
    feature = digit(feature, kCountSteps, int(branch.matches.size()));
    branch.guess.feature = feature * kSources + (longest.remembered ? 2 : longest.position >= prompt_length);
    branch.chance = from.chance * odds[branch.guess.feature];
  }
}

}  // namespace

size_t SuffixIndex::bucket(const int32_t* end, int order) const {
  uint64_t hash = 0;
  for (int back = 1; back <= order; ++back) hash = (hash + uint32_t(end[-back]) + 1) * 0x9E3779B97F4A7C15u;
  return (hash >> 32) & (latest_.size() - 1);
}

void SuffixIndex::link(int position) {
  for (size_t i = 0; i < kOrders.size() && kOrders[i] <= position; ++i) {
    int32_t& latest = latest_[bucket(tokens_.data() + position, kOrders[i])][i];
    earlier_[position][i] = latest;
    latest = position;
  }
}

void SuffixIndex::extend(std::span<const int32_t> tokens) {
  require(tokens_.size() + tokens.size() < size_t{1} << 30, "the text is too long to index");
  size_t position = tokens_.size();
  tokens_.insert(tokens_.end(), tokens.begin(), tokens.end());
  earlier_.resize(tokens_.size());
  if (latest_.size() < tokens_.size()) {
    latest_.assign(std::bit_ceil(2 * tokens_.size()), Links{});
    position = 0;
  }
  for (; position < tokens_.size(); ++position) link(int(position));
}

std::vector<Match> SuffixIndex::matches(std::span<const int32_t> text) const {
  constexpr int kLooks = 16;  // along each chain
  std::vector<Match> found;
  const int32_t* text_end = text.data() + text.size();
  for (size_t i = 0; i < kOrders.size() && size_t(kOrders[i]) <= text.size() && !latest_.empty(); ++i) {
    int position = latest_[bucket(text_end, kOrders[i])][i];
    for (int look = 0; look < kLooks && position > 0; ++look, position = earlier_[position][i]) {
      const int32_t* next = tokens_.data() + position;
      const int limit = std::min({kLongestMatch, position, int(text.size())});
      int length = 0;
      while (length < limit && next[-1 - length] == text_end[-1 - length]) ++length;
      if (length >= kOrders[i]) found.push_back({next, tokens_.data() + tokens_.size(), length, position});
    }
  }
  std::sort(found.begin(), found.end(),
            [](const Match& a, const Match& b) { return a.position > b.position; });
  const auto same = [](const Match& a, const Match& b) { return a.position == b.position; };
  found.erase(std::unique(found.begin(), found.end(), same), found.end());
  return found;
}

std::vector<Guess> guess_continuations(const SuffixIndex& index, int prompt_length,
                                       std::span<const float> odds, int max_nodes, int max_depth, float floor,
                                       std::span<const SuffixIndex* const> history) {
  require(odds.size() == kFeatures, "the odds do not match the features");
  std::vector<Match> matches = index.matches(index.tokens());
  for (const SuffixIndex* earlier : history) {
    require(earlier != nullptr, "an index is missing");
    for (Match match : earlier->matches(index.tokens())) {
      match.remembered = true;
      matches.push_back(match);
    }
  }
  std::vector<Guess> guesses;
  std::vector<Branch> open;
  for (Branch taken{{}, 0, 1, std::move(matches)}; int(guesses.size()) < max_nodes;) {
    if (taken.depth < max_depth) add_branches(taken, int(guesses.size()) - 1, prompt_length, odds, open);
    const auto best = std::max_element(open.begin(), open.end(),
                                       [](const Branch& a, const Branch& b) { return a.chance < b.chance; });
    // One guess is offered however unlikely, so that poor odds keep being measured.
    if (best == open.end() || (best->chance < floor && !guesses.empty())) break;
    taken = std::move(*best);
    open.erase(best);
    guesses.push_back(taken.guess);
  }
  return guesses;
}

}  // namespace longstride
