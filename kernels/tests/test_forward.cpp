// A row's logits depend on its own tokens alone.
#include "tests/harness.h"
#include "tests/inputs.h"
#include "tests/model.h"

namespace longstride::testing {
namespace {

std::span<const float> logit_rows(const std::vector<float>& logits, size_t first, size_t count = 1) {
  return std::span(logits).subspan(first * Model::kVocabulary, count * Model::kVocabulary);
}

std::vector<int32_t> part_of(const std::vector<int32_t>& tokens, int begin, int end) {
  return {tokens.begin() + begin, tokens.begin() + end};
}

TEST_EACH_SET(logits_equal_portable_for_any_pass_size_and_thread_count) {
  const std::vector<int32_t> tokens = Random(34).tokens(70, Model::kVocabulary);
  for (Format format : kFormats) {
    const std::vector<float> expected = Model(portable(), format, 1).feed(tokens, 0, 1, {0, 1, 2});
    CHECK(!same_bits(logit_rows(expected, 0), logit_rows(expected, 1)));
    for (int threads : {1, 2, 5}) {
      Model model(kernels, format, threads);
      for (int rows : {1, 2, 3, 4, 8, 17, 33, 70}) {
        describe("%s, %d threads, %d rows", name_of(format), threads, rows);
        // Pages move, so that no pass can lean on what an earlier one stored.
        CHECK(same_bits(model.feed(tokens, 0, rows, Random(rows).permutation(Model::kPages)), expected));
      }
    }
  }
}

TEST_EACH_SET(logits_do_not_depend_on_the_rest_of_the_batch) {
  Random random(35);
  const auto a = random.tokens(40, Model::kVocabulary), b = random.tokens(35, Model::kVocabulary),
             c = random.tokens(3, Model::kVocabulary);
  for (Format format : kFormats) {
    describe("%s", name_of(format));
    Model alone(kernels, format, 1), together(kernels, format, 3);
    const auto of_a = alone.feed(a, 0, 40, {0, 1}), of_b = alone.feed(b, 0, 35, {0, 1}),
               of_c = alone.feed(c, 0, 3, {0});

    CHECK(together.run({{part_of(a, 0, 39), 39, {}, {7, 2}, 0}, {part_of(b, 0, 5), 5, {}, {3}, 0}}).empty());
    const auto got = together.run(
        {{c, 3, {}, {9}, 2}, {{a[39]}, 40, {}, {7, 2}, 1}, {part_of(b, 5, 35), 35, {}, {3, 0}, 4}});
    CHECK(same_bits(logit_rows(got, 0, 2), logit_rows(of_c, 1, 2)));
    CHECK(same_bits(logit_rows(got, 2), logit_rows(of_a, 39)));
    CHECK(same_bits(logit_rows(got, 3, 4), logit_rows(of_b, 31, 4)));
  }
}

TEST_EACH_SET(a_shared_page_and_a_copied_page_continue_a_prefix) {
  const std::vector<int32_t> tokens = Random(36).tokens(50, Model::kVocabulary);
  Model model(kernels, Format::q8, 2);
  const std::vector<float> expected = model.feed(tokens, 0, 50, {0, 1});
  std::vector<int32_t> other = tokens;
  std::reverse(other.begin() + 41, other.end());
  model.feed(other, 0, 50, {4, 5});
  model.store->copy_page(5, 8);
  CHECK(same_bits(model.feed(tokens, 41, 9, {4, 8}), logit_rows(expected, 41, 9)));
}

TEST_EACH_SET(tree_nodes_equal_plain_decoding_and_so_does_what_follows_a_kept_path) {
  constexpr int kNodes = 14;
  const std::vector<int32_t> tree_pages = {5, 1, 8}, plain_pages = {0, 2, 3};
  Random random(37);
  int moved_across_pages = 0;
  for (Format format : kFormats) {
    Model model(kernels, format, 2), plain(kernels, format, 1);
    std::vector<int32_t> text = random.tokens(23, Model::kVocabulary);
    model.feed(part_of(text, 0, 22), 0, 22, tree_pages);
    for (int cached = 0; text.size() < 45;) {
      const int chain = int(text.size());
      describe("%s, chain %d", name_of(format), chain);
      const std::vector<int32_t> parents = random.tree(kNodes),
                                 drafts = random.tokens(kNodes, Model::kVocabulary);
      std::vector<int32_t> rows = drafts;
      rows.insert(rows.begin(), text.back());
      const std::vector<float> got = model.run({{rows, chain, parents, tree_pages, 1 + kNodes}});

      const std::vector<float> caught_up = plain.feed(text, cached, 1, plain_pages);
      CHECK(same_bits(logit_rows(got, 0), logit_rows(caught_up, chain - 1 - cached)));
      cached = chain;
      std::vector<int32_t> path;
      for (int node = 0; node < kNodes; ++node) {
        path = path_to(parents, node);
        text.resize(chain);
        for (int32_t step : path) text.push_back(drafts[step]);
        CHECK(same_bits(logit_rows(got, 1 + node),
                        logit_rows(plain.feed(text, chain, 1, plain_pages), path.size() - 1)));
      }

      model.store->keep_path(tree_pages, chain, path);
      moved_across_pages += (chain + path.back()) / kPageSlots != (int(text.size()) - 1) / kPageSlots;
      text.push_back(random.below(Model::kVocabulary));
    }
    const int last = int(text.size()) - 1;
    CHECK(same_bits(model.feed(text, last, 1, tree_pages),
                    logit_rows(plain.feed(text, 0, 70, plain_pages), last)));
  }
  CHECK(moved_across_pages > 0);
}

TEST_EACH_SET(a_tree_across_a_chunk_equals_plain_decoding_on_any_threads) {
  constexpr int kChain = kChunkSlots - 2;
  Random random(40);
  const std::vector<int32_t> parents = {-1, -1, 0, 1, 1, 3, 2, 5, 4, 7, 9}, path = path_to(parents, 10);
  const std::vector<int32_t> pages = random.permutation(Model::kPages);
  std::vector<int32_t> text = random.tokens(kChain, Model::kVocabulary);
  const std::vector<int32_t> drafts = random.tokens(parents.size(), Model::kVocabulary);
  for (int32_t node : path) text.push_back(drafts[node]);
  text.push_back(5);
  for (KvFormat kv : kKvFormats) {
    static std::vector<float> of_portable[2];
    std::vector<float>& expected = of_portable[int(kv)];
    if (expected.empty()) expected = Model(portable(), Format::q8, 1, kv).feed(text, 0, 100, pages);
    for (int threads : {1, 7}) {
      describe("%s, %d threads", name_of(kv), threads);
      Model model(kernels, Format::q8, threads, kv);
      CHECK(same_bits(model.feed(part_of(text, 0, kChain), 0, 128, pages), logit_rows(expected, 0, kChain)));
      const std::vector<float> got = model.run({{drafts, kChain, parents, pages, int(drafts.size())}});
      for (size_t depth = 0; depth < path.size(); ++depth) {
        CHECK(same_bits(logit_rows(got, path[depth]), logit_rows(expected, kChain + depth)));
      }
      model.store->keep_path(pages, kChain, path);
      CHECK(
          same_bits(model.feed(text, int(text.size()) - 1, 1, pages), logit_rows(expected, text.size() - 1)));
    }
  }
}

TEST_EACH_SET(a_tree_grown_in_several_passes_equals_one_pass) {
  Random random(38);
  const std::vector<int32_t> tokens = random.tokens(40, Model::kVocabulary), parents = random.tree(12);
  Model model(kernels, Format::q8, 2);
  const std::vector<float> expected = model.run({{tokens, 28, parents, {0, 1}, 12}});
  model.run({{part_of(tokens, 0, 28), 28, {}, {3}, 0}});
  for (int nodes = 3; nodes <= 12; nodes += 3) {
    CHECK(same_bits(
        model.run({{part_of(tokens, 25 + nodes, 28 + nodes), 28, part_of(parents, 0, nodes), {3, 2}, 3}}),
        logit_rows(expected, nodes - 3, 3)));
  }
}

TEST(an_abandoned_program_runs_no_more) {
  Model model(portable(), Format::q8, 2);
  const std::vector<float> before = model.run({{{1}, 1, {}, {0}, 1}});
  model.program.abandon();
  CHECK(!model.program.run({{{2}, 1, {}, {0}, 1}}));
  CHECK(same_bits(before, std::span(model.program.rows_of(model.logits)[0], Model::kVocabulary)));
}

}  // namespace
}  // namespace longstride::testing
