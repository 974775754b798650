// Attention over scattered pages, with windows, trees and grouped heads.
#include "runtime/program.h"
#include "tests/harness.h"
#include "tests/inputs.h"
#include "tests/reference_half.h"

namespace longstride::testing {
namespace {

constexpr int kNoWindow = 0x7FFFFFFF;
constexpr float kScoreScale = 0.3f;

// One head of one sequence: a query, a key and a value for every slot.
struct Head {
  Head(Random& random, int size, int chain, std::vector<int32_t> tree, int window)
      : size(size),
        chain(chain),
        window(window),
        parents(std::move(tree)),
        queries(random.floats(slots() * size, 4)),
        keys(random.floats(slots() * size)),
        values(random.floats(slots() * size)) {}

  int slots() const { return chain + int(parents.size()); }

  // The slot of each position up to that of `slot`.
  std::vector<int> history(int slot) const {
    std::vector<int> found;
    for (int i = 0; i < std::min(chain, slot + 1); ++i) found.push_back(i);
    for (int node : path_to(parents, slot - chain)) found.push_back(chain + node);
    return found;
  }

  // What plain decoding would hold on reaching `slot`.
  Head without_branches(int slot) const {
    Head plain = *this;
    plain.parents.clear();
    plain.chain = 0;
    for (int from : history(slot)) {
      for (auto part : {&Head::queries, &Head::keys, &Head::values}) {
        std::copy_n(&(this->*part)[from * size], size, &(plain.*part)[plain.chain * size]);
      }
      ++plain.chain;
    }
    return plain;
  }

  void check_close(int slot, const float* query, const float* got) const {
    std::vector<int> seen = history(slot);
    seen.erase(seen.begin(), seen.end() - std::min<size_t>(window, seen.size()));
    std::vector<double> sums(size);
    double total = 0;
    for (int other : seen) {
      double score = 0;
      for (int d = 0; d < size; ++d) score += double(query[d]) * from_half(to_half(keys[other * size + d]));
      const double weight = std::exp(score * kScoreScale);
      for (int d = 0; d < size; ++d) sums[d] += weight * from_half(to_half(values[other * size + d]));
      total += weight;
    }
    for (int d = 0; d < size; ++d) CHECK(within(1e-5, got[d], sums[d] / total));
  }

  int size, chain, window;
  std::vector<int32_t> parents;
  std::vector<float> queries, keys, values;
};

// The outputs of the slots from `first`, `each` queries at a time. Whatever the kernel has no right to
// use is hostile: the cache starts full of the largest half, and the scratch of NaN.
std::vector<float> attended(const Kernels& kernels, const Head& head, int first, int each) {
  const int size = head.size, pages = ceil_div(head.slots(), kPageSlots) + 2;
  const std::vector<int32_t> table = Random(first + each).permutation(pages);
  std::vector<Half> memory(pages * head_halves(size), 0x7BFF);
  const HeadCache cache{memory.data(), head_halves(size), table.data(), size};
  for (int slot = 0; slot < head.slots(); ++slot) {
    kernels.store_key_value(cache, slot, &head.keys[slot * size], &head.values[slot * size]);
  }
  std::vector<float> out((head.slots() - first) * size, kUntouched);
  for (int begin = first; begin < head.slots(); begin += each) {
    const int end = std::min(head.slots(), begin + each);
    std::vector<Query> queries;
    for (int slot = begin; slot < end; ++slot) {
      queries.push_back({&head.queries[slot * size], &out[(slot - first) * size], slot,
                         int(head.history(slot).size()) - 1});
    }
    std::vector<float> scratch(attention_scratch_floats(end, size), NAN);
    kernels.attend(
        {cache, queries.data(), end - begin, head.chain, head.parents.data(), head.window, kScoreScale},
        scratch.data());
  }
  return out;
}

std::vector<Head> varied_heads() {
  const struct {
    int size, chain, nodes, window;
  } shapes[] = {{1, 1, 0, kNoWindow}, {64, 32, 0, kNoWindow}, {7, 97, 0, kNoWindow}, {33, 70, 0, 1},
                {20, 130, 0, 33},     {128, 33, 0, 32},       {80, 1, 9, kNoWindow}, {16, 29, 12, kNoWindow},
                {40, 64, 20, 17},     {6, 31, 70, 3},         {10, 95, 40, 1},       {4, 60, 70, 40}};
  Random random(18);
  std::vector<Head> heads;
  for (auto [size, chain, nodes, window] : shapes)
    heads.emplace_back(random, size, chain, random.tree(nodes), window);
  return heads;
}

void describe_head(const Head& head) {
  describe("head size %d, chain %d, %zu nodes, window %d", head.size, head.chain, head.parents.size(),
           head.window);
}

TEST_EACH_SET(attention_matches_double_precision) {
  for (const Head& head : varied_heads()) {
    describe_head(head);
    const std::vector<float> got = attended(kernels, head, 0, kQueryBlock);
    for (int slot = 0; slot < head.slots(); ++slot) {
      head.check_close(slot, &head.queries[slot * head.size], &got[slot * head.size]);
    }
  }
}

TEST_EACH_SET(attention_equals_portable_in_blocks_of_any_size) {
  for (const Head& head : varied_heads()) {
    describe_head(head);
    const std::vector<float> expected = attended(portable(), head, 0, 1);
    for (int each : {1, 2, 3, 7, 17, kQueryBlock})
      CHECK(same_bits(attended(kernels, head, 0, each), expected));
  }
}

TEST_EACH_SET(a_tree_node_attends_exactly_as_in_plain_decoding) {
  for (Head& head : varied_heads()) {
    describe_head(head);
    // A sum of negative zeros must not show whether masked slots took part.
    for (int slot = 0; slot < head.slots(); ++slot) head.values[slot * head.size] = slot % 5 ? -0.0f : 1e-7f;
    const std::vector<float> got = attended(kernels, head, head.chain, kQueryBlock);
    for (int slot = head.chain; slot < head.slots(); ++slot) {
      const Head plain = head.without_branches(slot);
      CHECK(same_bits(std::span(got).subspan((slot - head.chain) * head.size, head.size),
                      attended(kernels, plain, plain.chain - 1, 1)));
    }
  }
}

TEST_EACH_SET(a_masked_slot_that_is_not_finite_changes_nothing) {
  Random random(19);
  Head head(random, 12, 40, {-1, -1, 1}, 8);
  const std::vector<float> expected = attended(kernels, head, 40, 3);
  // A sibling, and a slot that has left the window.
  for (int slot : {40, 32}) {
    for (int d = 0; d < head.size; ++d) {
      head.queries[slot * head.size + d] = head.keys[slot * head.size + d] =
          head.values[slot * head.size + d] = d % 2 ? NAN : INFINITY;
    }
  }
  const std::vector<float> got = attended(kernels, head, 40, 3);
  CHECK(same_bits(std::span(got).subspan(head.size), std::span(expected).subspan(head.size)));
}

TEST_EACH_SET(a_program_gives_each_query_head_its_groups_keys) {
  constexpr int kSize = 10, kKvHeads = 2, kGroupSize = 3, kKvWidth = kKvHeads * kSize, kWindow = 25;
  for (int threads : {1, 9}) {
    Random random(20);
    const std::vector<Span> spans = {{std::vector<int32_t>(37), 37, {}, {4, 1}, 0},
                                     {std::vector<int32_t>(35), 30, {-1, -1, 0, 1, 3}, {0, 3}, 0}};
    Program program(std::make_shared<Runtime>(kernels, threads),
                    std::make_shared<KvStore>(std::vector<KvShape>{{1, 4}, {kKvHeads, kSize}}, 5), 72, 1);
    const auto buffer = [&](int width) { return View{program.add_buffer(width, false), 0, width}; };
    const View keys = buffer(kKvWidth), values = buffer(kKvWidth), queries = buffer(kGroupSize * kKvWidth),
               out = buffer(kGroupSize * kKvWidth);
    program.store_kv(keys, values, 1);
    program.attend(queries, 1, {kWindow}, kScoreScale, out);

    std::vector<Head> heads;
    for (int i = 0; i < 2 * kKvHeads; ++i) {
      const Span& span = spans[i / kKvHeads];
      const Head& head = heads.emplace_back(random, kSize, span.chain, span.parents, kWindow);
      for (int slot = 0; slot < head.slots(); ++slot) {
        const int row = i / kKvHeads * 37 + slot, column = i % kKvHeads * kSize;
        std::copy_n(&head.keys[slot * kSize], kSize, program.rows_of(keys)[row] + column);
        std::copy_n(&head.values[slot * kSize], kSize, program.rows_of(values)[row] + column);
        std::copy_n(random.floats(kGroupSize * kSize, 4).data(), kGroupSize * kSize,
                    program.rows_of(queries)[row] + column * kGroupSize);
      }
    }
    CHECK(program.run(spans));
    for (int i = 0; i < 2 * kKvHeads; ++i) {
      for (int slot = 0; slot < heads[i].slots(); ++slot) {
        for (int member = 0; member < kGroupSize; ++member) {
          const int row = i / kKvHeads * 37 + slot, column = (i % kKvHeads * kGroupSize + member) * kSize;
          describe("%d threads, row %d, column %d", threads, row, column);
          heads[i].check_close(slot, program.rows_of(queries)[row] + column,
                               program.rows_of(out)[row] + column);
        }
      }
    }
  }
}

}  // namespace
}  // namespace longstride::testing
