// The suffix index against a scan of the whole text, and the trees of guesses that it grows.
#include "runtime/suffix_index.h"
#include "tests/harness.h"
#include "tests/inputs.h"

namespace longstride::testing {
namespace {

using Text = std::vector<int32_t>;

// How many tokens before `position` equal the end of `ending`.
int shared_ending(const Text& text, int position, const Text& ending) {
  const int limit = std::min({position, int(ending.size()), SuffixIndex::kLongestMatch});
  int length = 0;
  while (length < limit && text[position - 1 - length] == ending[ending.size() - 1 - length]) ++length;
  return length;
}

std::vector<Guess> guesses_after(const Text& text, int nodes, int depth, float floor = 0,
                                 int prompt_length = 0) {
  SuffixIndex index;
  index.extend(text);
  return guess_continuations(index, prompt_length, std::vector<float>(kFeatures, 0.5f), nodes, depth, floor);
}

TEST(matches_are_real_and_ordered_while_the_text_grows) {
  for (int vocabulary : {1, 2, 5, 40}) {
    Random random(vocabulary);
    SuffixIndex index;
    Text text;
    CHECK(index.matches(Text{0}).empty());
    while (text.size() < 600) {
      const Text more = random.tokens(random.below(9), vocabulary);
      index.extend(more);
      text.insert(text.end(), more.begin(), more.end());
      describe("vocabulary %d, %zu tokens", vocabulary, text.size());
      int previous = int(text.size());
      for (const SuffixIndex::Match& match : index.matches(text)) {
        CHECK(match.position < previous && match.length >= 1);
        CHECK(match.length == shared_ending(text, match.position, text));
        CHECK(std::equal(match.next, match.end, text.begin() + match.position, text.end()));
        previous = match.position;
      }
    }
  }
}

TEST(rare_endings_are_found_wherever_they_occur) {
  Random random(31);
  const Text text = random.tokens(1000, 400);
  SuffixIndex index;
  for (int32_t token : text) index.extend(Text{token});
  for (int end = 1; end <= 1000; end += 3) {
    describe("end %d", end);
    const Text ending(text.begin() + std::max(0, end - 20), text.begin() + end);
    std::vector<int> expected, got;
    for (int position = 999; position > 0; --position) {
      if (shared_ending(text, position, ending) > 0) expected.push_back(position);
    }
    for (const SuffixIndex::Match& match : index.matches(ending)) got.push_back(match.position);
    CHECK(got == expected);
  }
}

TEST(a_long_old_match_is_found_behind_many_short_ones) {
  const Text phrase = Random(32).permutation(14);
  Text text = phrase;
  for (int i = 0; i < 100; ++i) {
    text.push_back(100 + i);
    text.insert(text.end(), phrase.end() - 4, phrase.end());
  }
  SuffixIndex index;
  index.extend(text);
  const auto matches = index.matches(phrase);
  CHECK(!matches.empty() && matches.back().position == 14 && matches.back().length == 14);
}

TEST(a_repeat_is_guessed_as_a_chain_within_the_limits) {
  const Text text = {1, 2, 3, 4, 5, 6, 7, 1, 2};
  const std::vector<Guess> guesses = guesses_after(text, 4, 9);
  CHECK(guesses.size() == 4);
  for (int i = 0; i < 4; ++i) CHECK(guesses[i].token == 3 + i && guesses[i].parent == i - 1);
  CHECK(guesses_after(text, 9, 2).size() == 2);
  CHECK(guesses_after(text, 0, 9).empty() && guesses_after(text, 9, 0).empty());
  CHECK(guesses_after(text, 9, 9, 0.1f).size() == 3);
  CHECK(guesses_after(text, 9, 9, 0.9f).size() == 1);
  CHECK(guesses_after({1, 2, 3}, 9, 9).empty() && guesses_after({}, 9, 9).empty());
}

TEST(guesses_branch_where_matches_disagree) {
  const std::vector<Guess> guesses = guesses_after({1, 2, 3, 10, 1, 2, 3, 11, 1, 2}, 3, 9, 0, 4);
  CHECK(guesses.size() == 3 && guesses[0].token == 3 && guesses[0].parent == -1);
  CHECK(guesses[1].token == 11 && guesses[1].parent == 0 && guesses[1].feature % kSources == 1);
  CHECK(guesses[2].token == 10 && guesses[2].parent == 0 && guesses[2].feature % kSources == 0);
}

TEST(guesses_form_a_tree_of_past_continuations_likeliest_first) {
  Random random(33);
  std::vector<float> odds(kFeatures);
  for (float& odd : odds) odd = float(1 + random.below(99)) / 100;
  for (int trial = 0; trial < 50; ++trial) {
    describe("trial %d", trial);
    const Text text = random.tokens(200, 2 + trial % 5);
    SuffixIndex index;
    index.extend(text);
    std::vector<Text> paths;
    std::vector<float> chances;
    for (Guess guess : guess_continuations(index, 100, odds, 24, 6, 0)) {
      CHECK(guess.parent >= -1 && guess.parent < int(paths.size()));
      CHECK(guess.feature >= 0 && guess.feature < kFeatures);
      Text path = guess.parent < 0 ? Text{text.back()} : paths[guess.parent];
      path.push_back(guess.token);
      CHECK(path.size() <= 1 + 6 && std::count(paths.begin(), paths.end(), path) == 0);
      CHECK(std::search(text.begin(), text.end(), path.begin(), path.end()) != text.end());
      paths.push_back(path);
      chances.push_back((guess.parent < 0 ? 1 : chances[guess.parent]) * odds[guess.feature]);
    }
    CHECK(paths.size() == 24 && std::is_sorted(chances.rbegin(), chances.rend()));
  }
}

}  // namespace
}  // namespace longstride::testing
