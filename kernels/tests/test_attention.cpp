// Attention over scattered pages, with windows, trees and grouped heads, in both cache formats.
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
  Head(Random& random, KvFormat format, int size, int chain, std::vector<int32_t> tree, int window)
      : format(format),
        size(size),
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
    double total = sink ? std::exp(double(*sink)) : 0;
    for (int other : seen) {
      double score = 0;
      for (int d = 0; d < size; ++d) score += double(query[d]) * from_half(to_half(keys[other * size + d]));
      const double weight = std::exp(score * kScoreScale);
      for (int d = 0; d < size; ++d) sums[d] += weight * from_half(to_half(values[other * size + d]));
      total += weight;
    }
    // Bytes are off by 0.7% of a value's deviation, and by 1.1% of a score's.
    const double noise = 0.58 * (0.007 + 0.011 * kScoreScale * 4 * 0.58 * 0.58 * std::sqrt(size));
    double squares = 0;
    for (int d = 0; d < size; ++d) {
      CHECK(within(format == KvFormat::q8 ? 5 * noise : 1e-5, got[d], sums[d] / total));
      squares += std::pow(got[d] - sums[d] / total, 2);
    }
    CHECK(std::sqrt(squares / size) < 2 * noise);
  }

  KvFormat format;
  int size, chain, window;
  std::vector<int32_t> parents;
  std::vector<float> queries, keys, values;
  const float* sink = nullptr;
};

// The outputs of the slots from `first`, `each` queries at a time. With `split`, each chunk is a task of its
// own. Whatever the kernel has no right to use is hostile: the cache starts full of huge numbers, and the
// scratch of NaN.
std::vector<float> attended(const Kernels& kernels, const Head& head, int first, int each,
                            bool split = false) {
  const int size = head.size, pages = ceil_div(head.slots(), kPageSlots) + 2;
  const std::vector<int32_t> table = Random(first + each).permutation(pages);
  std::vector<uint8_t> memory(pages * head_bytes(head.format, size), 0x7B);
  const HeadCache cache{memory.data(), head_bytes(head.format, size), table.data(), size, head.format};
  std::vector<float> scratch(attention_scratch_floats(int(head.parents.size()), size), NAN);
  for (int slot = 0; slot < head.slots(); ++slot) {
    kernels.store_key_value(cache, slot, &head.keys[slot * size], &head.values[slot * size], scratch.data());
  }
  std::vector<float> out((head.slots() - first) * size, kUntouched);
  for (int begin = first; begin < head.slots(); begin += each) {
    const int count = std::min(head.slots() - begin, each);
    std::vector<Query> queries;
    int chunks = 0;
    for (int slot = begin; slot < begin + count; ++slot) {
      const int position = int(head.history(slot).size()) - 1;
      queries.push_back({&head.queries[slot * size], &out[(slot - first) * size], slot, position, head.sink});
      chunks = std::max(chunks, position / kChunkSlots + 1);
    }
    const auto attend = [&](int first_chunk, int end_chunk, float* partials) {
      std::fill(scratch.begin(), scratch.end(), NAN);
      kernels.attend({cache, queries.data(), count, head.chain, head.parents.data(), head.window, kScoreScale,
                      0, first_chunk, end_chunk, partials},
                     scratch.data());
    };
    if (!split) {
      attend(0, chunks, nullptr);
      continue;
    }
    const size_t floats = partial_floats(size), stride = count * floats;
    std::vector<float> partials(chunks * stride, NAN);
    for (int chunk = chunks - 1; chunk >= 0; --chunk) attend(chunk, chunk + 1, &partials[chunk * stride]);
    for (int q = 0; q < count; ++q)
      kernels.merge_chunks(cache, &partials[q * floats], stride, chunks, queries[q]);
  }
  return out;
}

// A path with a leaf beside each of its nodes, so that node i of the path lies in slot 2i + 1.
std::vector<int32_t> comb(int depth) {
  std::vector<int32_t> parents;
  for (int i = 0; i < 2 * depth; ++i) parents.push_back(i / 2 * 2 - 1);
  return parents;
}

std::vector<Head> varied_heads() {
  constexpr int kChunk = kChunkSlots;
  const struct {
    int size, chain, nodes, window;
  } shapes[] = {{1, 1, 0, kNoWindow},
                {64, 32, 0, kNoWindow},
                {7, 97, 0, kNoWindow},
                {33, 70, 0, 1},
                {20, 130, 0, 33},
                {128, 33, 0, 32},
                {80, 1, 9, kNoWindow},
                {16, 29, 12, kNoWindow},
                {40, 64, 20, 17},
                {6, 31, 70, 3},
                {10, 95, 40, 1},
                {4, 60, 70, 40},
                {512, 3, 4, kNoWindow},
                {8, 2 * kChunk + 9, 0, kNoWindow},
                {12, kChunk - 2, 40, kNoWindow},
                {9, kChunk, 20, 3},
                {5, 2 * kChunk - 3, 30, kChunk}};
  Random random(18);
  std::vector<Head> heads;
  for (KvFormat format : kKvFormats) {
    for (auto [size, chain, nodes, window] : shapes)
      heads.emplace_back(random, format, size, chain, random.tree(nodes), window);
    // Paths over several pages, on both sides of a chunk's end.
    for (int window : {kNoWindow, 20}) heads.emplace_back(random, format, 36, kChunk - 37, comb(45), window);
  }
  return heads;
}

// Long chains are slow to check whole, and it is their last chunks that are new.
int first_checked(const Head& head) { return head.chain > 200 ? head.chain - 20 : 0; }

void describe_head(const Head& head) {
  describe("%s, head size %d, chain %d, %zu nodes, window %d", name_of(head.format), head.size, head.chain,
           head.parents.size(), head.window);
}

TEST_EACH_SET(attention_matches_double_precision) {
  for (const Head& head : varied_heads()) {
    describe_head(head);
    const int first = first_checked(head);
    const std::vector<float> got = attended(kernels, head, first, kQueryBlock);
    for (int slot = first; slot < head.slots(); ++slot) {
      head.check_close(slot, &head.queries[slot * head.size], &got[(slot - first) * head.size]);
    }
  }
}

TEST_EACH_SET(a_sink_takes_its_share_once_however_many_chunks_there_are) {
  Random random(91);
  for (KvFormat format : kKvFormats) {
    Head head(random, format, 12, kChunkSlots + 5, random.tree(6), kNoWindow);
    const int first = first_checked(head);
    for (const float sink : {-200.0f, 0.0f, 6.0f, 200.0f}) {
      describe("%s, sink %g", name_of(format), sink);
      head.sink = &sink;
      const std::vector<float> got = attended(kernels, head, first, kQueryBlock);
      CHECK(same_bits(got, attended(portable(), head, first, 3, true)));
      for (int slot = first; slot < head.slots(); ++slot)
        head.check_close(slot, &head.queries[slot * head.size], &got[(slot - first) * head.size]);
    }
  }
}

TEST_EACH_SET(attention_equals_portable_in_blocks_of_any_size_whole_or_split) {
  static const std::vector<Head> heads = varied_heads();
  static std::vector<std::vector<float>> expected;
  for (size_t i = 0; i < heads.size(); ++i) {
    const Head& head = heads[i];
    describe_head(head);
    if (i == expected.size()) expected.push_back(attended(portable(), head, first_checked(head), 1));
    for (int each : {1, 2, 3, 7, 17, kQueryBlock})
      CHECK(same_bits(attended(kernels, head, first_checked(head), each, each % 4 == 3), expected[i]));
  }
}

TEST_EACH_SET(a_tree_node_attends_exactly_as_in_plain_decoding) {
  for (Head& head : varied_heads()) {
    describe_head(head);
    // A sum of negative zeros must not show whether masked slots took part.
    for (int slot = 0; slot < head.slots(); ++slot) head.values[slot * head.size] = slot % 5 ? -0.0f : 1e-7f;
    const std::vector<float> got = attended(kernels, head, head.chain, kQueryBlock);
    CHECK(same_bits(got, attended(kernels, head, head.chain, 5, true)));
    // One plain run along the path to a node checks all of its ancestors.
    std::vector<bool> checked(head.slots());
    for (int slot = head.slots() - 1; slot >= head.chain; --slot) {
      if (checked[slot]) continue;
      const std::vector<int> history = head.history(slot);
      const int first = head.parents[slot - head.chain] < 0 || checked[history.end()[-2]]
                            ? int(history.size()) - 1
                            : head.chain;
      const std::vector<float> plain = attended(kernels, head.without_branches(slot), first, 1);
      for (int position = first; position < int(history.size()); ++position) {
        checked[history[position]] = true;
        CHECK(same_bits(std::span(got).subspan((history[position] - head.chain) * head.size, head.size),
                        std::span(plain).subspan((position - first) * head.size, head.size)));
      }
    }
  }
}

// AVX2 adds products in 16 bits. They are largest for a key that is parallel to the query, and for equal
// values.
TEST_EACH_SET(integer_sums_are_exact_at_their_bounds) {
  Random random(21);
  for (int size : {32, 64, 96, 128}) {
    for (int kind = 0; kind < 24; ++kind) {
      describe("head size %d, kind %d", size, kind);
      Head head(random, KvFormat::q8, size, 34, {}, kNoWindow);
      // The rotation turns few dimensions into a flat vector, and many into a bell.
      std::vector<float> direction(size);
      for (int i = 0; i < 1 << kind % 8; ++i) {
        const int d = random.below(size);
        direction[d] = kind % 2 ? 1.0f : random.bell();
      }
      for (int i = 0; i < head.slots() * size; ++i) {
        const int slot = i / size;
        head.queries[i] = direction[i % size] * (slot % 2 ? 1e-3f : -0.1f);
        head.keys[i] = direction[i % size] * (slot % 3 == kind % 3 ? -1.0f : 1.0f);
        head.values[i] = direction[i % size] * (kind < 12 ? 1.0f : head.keys[slot * size] < 0 ? 1.0f : -1.0f);
      }
      CHECK(same_bits(attended(kernels, head, 26, 8), attended(portable(), head, 26, 8)));
    }
  }
}

TEST_EACH_SET(zeros_and_extremes_attend_alike_everywhere) {
  Random random(22);
  for (KvFormat format : kKvFormats) {
    for (auto part : {&Head::queries, &Head::keys, &Head::values}) {
      for (float factor : {0.0f, 1e-42f, 1e-20f, 1e4f, 1e12f}) {
        describe("%s, times %g", name_of(format), factor);
        Head head(random, format, 24, kChunkSlots + 2, {}, kNoWindow);
        for (float& x : head.*part) x *= factor;
        const std::vector<float> got = attended(kernels, head, kChunkSlots - 1, 3);
        CHECK(std::all_of(got.begin(), got.end(), [](float x) { return std::isfinite(x); }));
        CHECK(same_bits(got, attended(portable(), head, kChunkSlots - 1, 1, true)));
      }
    }
  }
}

TEST_EACH_SET(a_query_that_is_not_finite_gives_nan_and_spares_its_neighbours) {
  Random random(23);
  for (KvFormat format : kKvFormats) {
    for (int chain : {9, kChunkSlots + 9}) {
      describe("%s, chain %d", name_of(format), chain);
      Head head(random, format, 40, chain, {}, kNoWindow);
      const std::vector<float> expected = attended(kernels, head, chain - 3, 3);
      head.queries[(chain - 3) * 40 + 7] = NAN;
      head.queries[(chain - 2) * 40 + 35] = INFINITY;
      const std::vector<float> got = attended(kernels, head, chain - 3, 3);
      CHECK(std::all_of(got.begin(), got.end() - 40, [](float x) { return x != x; }));
      CHECK(same_bits(std::span(got).last(40), std::span(expected).last(40)));
    }
  }
}

TEST_EACH_SET(a_masked_slot_that_is_not_finite_changes_nothing) {
  Random random(19);
  for (KvFormat format : kKvFormats) {
    Head head(random, format, 12, 40, {-1, -1, 1}, 8);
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
}

TEST_EACH_SET(a_program_gives_each_query_head_its_groups_keys) {
  constexpr int kSize = 10, kKvHeads = 2, kGroupSize = 3, kKvWidth = kKvHeads * kSize, kWindow = 25;
  for (auto [format, threads] : {std::pair{KvFormat::q8, 1}, {KvFormat::q8, 9}, {KvFormat::f16, 9}}) {
    Random random(20);
    const std::vector<Span> spans = {{std::vector<int32_t>(37), 37, {}, {4, 1}, 0},
                                     {std::vector<int32_t>(35), 30, {-1, -1, 0, 1, 3}, {0, 3}, 0}};
    Program program(std::make_shared<Runtime>(kernels, threads),
                    std::make_shared<KvStore>(std::vector<KvShape>{{1, 4}, {kKvHeads, kSize, format}}, 5), 72,
                    1);
    const auto buffer = [&](int width) { return View{program.add_buffer(width, false), 0, width}; };
    const View keys = buffer(kKvWidth), values = buffer(kKvWidth), queries = buffer(kGroupSize * kKvWidth),
               out = buffer(kGroupSize * kKvWidth);
    program.store_kv(keys, values, 1);
    program.attend(queries, 1, {kWindow}, kScoreScale, out);

    std::vector<Head> heads;
    for (int i = 0; i < 2 * kKvHeads; ++i) {
      const Span& span = spans[i / kKvHeads];
      const Head& head = heads.emplace_back(random, format, kSize, span.chain, span.parents, kWindow);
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
