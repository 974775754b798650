// Whatever Python passes, it gets an exception and not a crash.
#include <climits>

#include "runtime/sampler.h"
#include "runtime/suffix_index.h"
#include "tests/harness.h"
#include "tests/model.h"
#include "tests/workbench.h"

namespace longstride::testing {
namespace {

TEST(bad_spans_are_refused_and_leave_the_program_usable) {
  const Span good{{1, 2}, 2, {}, {0}, 1};
  const std::pair<const char*, Span> cases[] = {
      {"no tokens", {{}, 1, {}, {0}, 0}},
      {"a negative token", {{-1}, 1, {}, {0}, 1}},
      {"a token past the vocabulary", {{Model::kVocabulary}, 1, {}, {0}, 1}},
      {"more tokens than slots", {{1, 2}, 1, {}, {0}, 1}},
      {"no chain", {{1}, 0, {-1}, {0}, 1}},
      {"a negative chain", {{1}, INT_MIN, {}, {0}, 1}},
      {"a chain that overflows", {{1}, INT_MAX, {-1}, {0}, 1}},
      {"its own parent", {{1}, 1, {0}, {0}, 1}},
      {"a later parent", {{1}, 1, {1, -1}, {0}, 1}},
      {"a parent below -1", {{1}, 1, {-2}, {0}, 1}},
      {"too many nodes", {{1}, 1, std::vector<int32_t>(5000, -1), std::vector<int32_t>(200), 1}},
      {"no pages", {{1}, 1, {}, {}, 1}},
      {"no page for the chain", {{1}, kPageSlots + 1, {}, {0}, 1}},
      {"no page for a node", {{1}, kPageSlots, {-1}, {0}, 1}},
      {"a negative page", {{1}, 1, {}, {-1}, 1}},
      {"a page past the cache", {{1}, 1, {}, {Model::kPages}, 1}},
      {"a negative count wanted", {{1}, 1, {}, {0}, -1}},
      {"more wanted than given", {{1}, 5, {}, {0}, 2}},
      {"too many rows", {std::vector<int32_t>(Model::kMaxRows + 1), 160, {}, {1, 2, 3, 4, 5}, 1}},
  };
  Model model(portable(), Format::q8, 2);
  const std::vector<float> expected = model.run({good});
  for (const auto& [name, span] : cases) {
    describe("%s", name);
    CHECK_REFUSED(model.program.run({span}));
    CHECK_REFUSED(model.program.run({good, span}));
  }
  CHECK(model.run({}).empty());
  CHECK(same_bits(model.run({good}), expected));
}

TEST(bad_views_and_shapes_are_refused) {
  const auto runtime = std::make_shared<Runtime>(portable(), 1);
  const auto store = std::make_shared<KvStore>(std::vector<KvShape>{{2, 16}}, 1);
  CHECK_REFUSED(Program(runtime, store, 0, 0));
  CHECK_REFUSED(Program(runtime, store, 1, 2));
  CHECK_REFUSED(Program(runtime, store, INT_MAX, 1));

  Program program(runtime, store, 4, 1);
  for (int width : {0, -1, INT_MAX}) CHECK_REFUSED(program.add_buffer(width, false));
  const View a{program.add_buffer(32, false), 0, 32}, b{program.add_buffer(32, false), 0, 32},
      narrowed{program.add_buffer(32, true), 0, 32}, odd{a.buffer, 0, 31};
  const auto matrix = std::make_shared<Matrix>(runtime, Format::q8, 32, 32);

  for (View bad : {View{-1, 0, 32},
                   {3, 0, 32},
                   {0, -1, 32},
                   {0, 1, 32},
                   {0, 0, 33},
                   {0, 0, 0},
                   {0, 0, -1},
                   {0, INT_MAX, 32},
                   {0, 1, INT_MAX}}) {
    describe("view %d, %d, %d", bad.buffer, bad.start, bad.width);
    CHECK_REFUSED(program.rows_of(bad));
    CHECK_REFUSED(program.add(b, bad, b));
    CHECK_REFUSED(program.linear(b, matrix, {}, bad));
  }
  for (View bad : {odd, narrowed}) {
    describe("buffer %d, width %d", bad.buffer, bad.width);
    CHECK_REFUSED(program.embed(matrix, bad));
    CHECK_REFUSED(program.rotations(std::vector<float>(16), 1, bad));
    CHECK_REFUSED(program.rms_norm(b, std::vector<float>(32), 1, bad));
    CHECK_REFUSED(program.rotate(bad, b, b.width, b));
    CHECK_REFUSED(program.rotate(b, bad, b.width, b));
    CHECK_REFUSED(program.linear(bad, matrix, {}, b));
    CHECK_REFUSED(program.linear(b, matrix, {}, bad));
    CHECK_REFUSED(program.add(bad, b, b));
    CHECK_REFUSED(program.gated(b, bad, Gate::silu, b));
    CHECK_REFUSED(program.store_kv(bad, bad, 0));
    CHECK_REFUSED(program.store_kv(b, bad, 0));
    CHECK_REFUSED(program.attend(bad, 0, {1}, 1, b));
    CHECK_REFUSED(program.narrow(bad, narrowed));
  }
  describe("good views");
  for (int layer : {-1, 1}) {
    CHECK_REFUSED(program.store_kv(a, b, layer));
    CHECK_REFUSED(program.attend(a, layer, {1}, 1, b));
  }
  CHECK_REFUSED(program.attend(odd, 0, {1}, 1, odd));
  CHECK_REFUSED(program.attend(a, 0, {0}, 1, b));
  CHECK_REFUSED(program.attend(a, 0, {1}, NAN, b));
  CHECK_REFUSED(program.attend(a, 0, {1}, 1, b, std::vector<float>(99)));
  CHECK_REFUSED(program.rotations(std::vector<float>(16, NAN), 1, a));
  CHECK_REFUSED(program.rms_norm(a, {}, 1, b));
  CHECK_REFUSED(program.rms_norm(a, std::vector<float>(5), 1, b));
  CHECK_REFUSED(program.linear(a, matrix, std::vector<float>(31), b));
  CHECK_REFUSED(program.linear(a, matrix, {}, a));
  CHECK_REFUSED(program.narrow(a, b));
  CHECK_REFUSED(program.run({{{0, 0}, 2, {}, {0}, 2}}));
  CHECK(program.run({{{0, 0}, 2, {}, {0}, 1}}));
}

TEST(bad_gates_columns_and_vectors_are_refused) {
  Workbench bench(portable(), 1, {{2, 16}, {0, 32}});
  Program& program = bench.program;
  const View a = bench.buffer(32), b = bench.buffer(32), narrowed = bench.buffer(32, true),
             odd{a.buffer, 0, 31};
  for (View bad : {odd, narrowed}) {
    CHECK_REFUSED(program.scale(bad, 1, b));
    CHECK_REFUSED(program.soft_cap(bad, 1, b));
    CHECK_REFUSED(program.gated({a.buffer, 0, 1}, bad, Gate::sigmoid, b));
    CHECK_REFUSED(program.pick_columns(bad, 32, 32, b));
  }
  for (float cap : {0.0f, -1.0f, NAN}) CHECK_REFUSED(program.soft_cap(a, cap, b));
  for (int head : {0, -16, 4, 24, INT_MAX}) CHECK_REFUSED(program.rotate(a, {b.buffer, 0, 8}, head, a));
  for (auto [size, period] : {std::pair{0, 1}, {-1, 1}, {4, 3}, {3, 3}, {4, 5}, {1, INT_MAX}}) {
    CHECK_REFUSED(program.pick_columns(a, size, period, b));
  }
  CHECK_REFUSED(program.pick_columns(a, 32, 32, a));
  for (auto [view, layer] : {std::pair{a, -1}, {a, 0}, {a, 2}, {odd, 1}}) {
    CHECK_REFUSED(program.store_vector(view, layer));
    CHECK_REFUSED(program.previous_vector(layer, view));
  }
  CHECK_REFUSED(program.store_kv(a, a, 1));
  CHECK_REFUSED(program.attend(a, 1, {1}, 1, b));
  CHECK_REFUSED(program.attend(a, 0, {1, -1}, 1, b));
}

TEST(bad_recurrent_ops_states_and_paths_are_refused) {
  Workbench bench(portable(), 1);
  Program& program = bench.program;
  const View a = bench.buffer(8), b = bench.buffer(8), narrowed = bench.buffer(8, true), two{a.buffer, 0, 2},
             three{a.buffer, 0, 3};
  const std::vector<float> pair(2), taps(16);
  for (int states : {-1, INT_MAX}) CHECK_REFUSED(Program(bench.runtime, bench.store, 1, 1, states));
  Program stateless(bench.runtime, bench.store, 1, 1);
  const View in{stateless.add_buffer(8, false), 0, 8}, out{stateless.add_buffer(8, false), 0, 8};
  CHECK_REFUSED(stateless.convolve(in, taps, out));
  for (int weights : {0, 8, 17, 72}) CHECK_REFUSED(program.convolve(a, std::vector<float>(weights), b));
  for (View bad : {b, two, narrowed}) CHECK_REFUSED(program.convolve(bad, taps, b));
  for (int size : {0, -4, 2, 3, 16})
    CHECK_REFUSED(program.delta_rule(a, a, a, two, two, pair, pair, size, b));
  for (int place = 0; place < 6; ++place) {
    for (View bad : {three, narrowed}) {
      View views[] = {a, a, a, two, two, b};
      views[place] = bad;
      CHECK_REFUSED(
          program.delta_rule(views[0], views[1], views[2], views[3], views[4], pair, pair, 4, views[5]));
    }
  }
  CHECK_REFUSED(program.delta_rule(a, a, a, two, two, {0}, pair, 4, b));
  CHECK_REFUSED(program.delta_rule(a, a, a, two, two, pair, {0}, 4, b));

  program.convolve(a, taps, b);
  program.delta_rule(a, a, a, two, two, pair, pair, 4, b);
  CHECK_REFUSED(program.keep_path(0, {0}));
  CHECK_REFUSED(program.run({span_of(1, 5, {-1, 0})}));  // half a tree
  const Span good = span_of(4, 5, {-1, 0});
  for (int state : {-1, Workbench::kStates}) {
    Span span = good;
    span.state = state;
    CHECK_REFUSED(program.run({span}));
    CHECK_REFUSED(program.copy_state(state, 0));
    CHECK_REFUSED(program.copy_state(0, state));
  }
  for (auto save : {std::pair{3, 1}, {6, 1}, {4, 0}, {4, -1}, {4, Workbench::kStates}}) {
    Span span = good;
    span.saves = {save};
    CHECK_REFUSED(program.run({span}));
  }
  CHECK(program.run({good}));
  CHECK_REFUSED(program.keep_path(1, {0}));
  for (int32_t node : {-1, 2}) CHECK_REFUSED(program.keep_path(0, {0, node}));
  program.keep_path(0, {0, 1});
}

TEST(bad_experts_and_shortlists_are_refused) {
  Workbench bench(portable(), 1);
  Program& program = bench.program;
  const View a = bench.buffer(32), b = bench.buffer(32), narrowed = bench.buffer(32, true),
             odd{a.buffer, 0, 31}, two{a.buffer, 0, 2};
  const auto square = std::make_shared<Matrix>(bench.runtime, Format::q8, 32, 32),
             tall = std::make_shared<Matrix>(bench.runtime, Format::q8, 64, 32);
  const Expert good{tall, square};
  const std::vector<int32_t> order = Random(0).permutation(32);
  for (int chosen : {0, -1, 3}) {
    CHECK_REFUSED(program.mix_experts(a, two, {chosen, {1, 1}}, {good, good}, Gate::silu, b));
    CHECK_REFUSED(program.clustered(a, two, chosen, square, order, b));
  }
  CHECK_REFUSED(program.mix_experts(a, two, {1, {1}}, {good, good}, Gate::silu, b));
  CHECK_REFUSED(program.mix_experts(a, two, {1, {1, 1}}, {good}, Gate::silu, b));
  CHECK_REFUSED(program.mix_experts(a, two, {1, {1, 1}, true, true, {0}}, {good, good}, Gate::silu, b));
  CHECK_REFUSED(program.mix_experts(a, two, {1, {1, 1}, true, false, {0, 0}}, {good, good}, Gate::silu, b));
  CHECK_REFUSED(program.scale_by_position(a, 0.1f, 0, b));
  for (const Expert& bad : {Expert{},
                            {tall, nullptr},
                            {square, square},
                            {tall, tall},
                            {square, square, square},
                            {tall, square, nullptr, {1, 2}}}) {
    CHECK_REFUSED(program.mix_experts(a, two, {1, {1, 1}}, {good, bad}, Gate::silu, b));
  }
  for (auto [x, out] : {std::pair{odd, b}, {b, odd}, {narrowed, b}}) {
    CHECK_REFUSED(program.mix_experts(x, two, {1, {1, 1}}, {good, good}, Gate::silu, out));
    CHECK_REFUSED(program.shortlisted(x, square, 0, out));
    CHECK_REFUSED(program.clustered(x, two, 1, square, order, out));
  }
  CHECK_REFUSED(program.clustered(a, odd, 1, square, order, b));
  for (const auto& bad :
       {std::vector<int32_t>(31), std::vector<int32_t>(32, -1), std::vector<int32_t>(32, 32)}) {
    CHECK_REFUSED(program.clustered(a, two, 1, square, bad, b));
  }
  for (int common : {-1, 2}) CHECK_REFUSED(program.shortlisted(a, square, common, b));
  CHECK_REFUSED(program.shortlisted(a, square, 0, a));

  program.shortlisted(a, square, 0, b);
  Span span = span_of(1, 1);
  for (int32_t panel : {-1, 1}) {
    span.shortlist = {panel};
    CHECK_REFUSED(program.run({span}));
  }
  span.shortlist = {0};
  CHECK(program.run({span}));
}

TEST(bad_caches_tables_and_paths_are_refused) {
  CHECK_REFUSED(KvStore({}, 1));
  for (KvShape shape : {KvShape{0, 0}, {1, 0}, {-1, 8}, {INT_MAX, 8}, {1, INT_MAX}}) {
    CHECK_REFUSED(KvStore({shape}, 1));
  }
  for (int pages : {0, -1}) CHECK_REFUSED(KvStore({{1, 8}}, pages));
  CHECK_REFUSED(KvStore({{1 << 16, 1 << 16}}, INT_MAX));

  KvStore store({{1, 8}}, 2);
  for (int page : {-1, 2}) {
    CHECK_REFUSED(store.copy_page(page, 0));
    CHECK_REFUSED(store.copy_page(0, page));
    CHECK_REFUSED(store.keep_path({page}, 1, {1}));
  }
  for (int chain : {-1, kPageSlots - 1, INT_MAX}) CHECK_REFUSED(store.keep_path({0}, chain, {1}));
  for (const std::vector<int32_t>& path : {std::vector<int32_t>{-1}, {1, 1}, {2, 1}, {0, 31}, {INT_MAX}}) {
    CHECK_REFUSED(store.keep_path({0}, 1, path));
  }
}

TEST(bad_matrices_and_runtimes_are_refused) {
  CHECK_REFUSED(kernels_named("mmx"));
  for (int threads : {0, -1, INT_MAX}) CHECK_REFUSED(Runtime(portable(), threads));

  const auto runtime = std::make_shared<Runtime>(portable(), 2);
  for (int size : {0, -1, INT_MAX}) {
    CHECK_REFUSED(Matrix(runtime, Format::q8, size, 1));
    CHECK_REFUSED(Matrix(runtime, Format::q8, 1, size));
  }
  Matrix matrix(runtime, Format::q8, 40, 1);
  std::vector<float> weights(41);
  const auto* bytes = reinterpret_cast<const uint8_t*>(weights.data());
  for (int first_row : {-32, 1, 64}) CHECK_REFUSED(matrix.pack(first_row, bytes, 4, Dtype::f32));
  CHECK_REFUSED(matrix.pack(0, bytes, 6, Dtype::f32));
  CHECK_REFUSED(matrix.pack(0, bytes, 41 * 4, Dtype::f32));
  CHECK_REFUSED(matrix.pack(32, bytes, 9 * 4, Dtype::f32));
  CHECK(matrix.pack(0, bytes, 40 * 4, Dtype::f32));
  weights[39] = NAN;
  CHECK(!matrix.pack(0, bytes, 40 * 4, Dtype::f32));
  CHECK_REFUSED(time_reading(*runtime, {}, 0));
}

TEST(bad_sampling_and_lookup_arguments_are_refused) {
  const std::vector<float> logits(40);
  Sampler sampler(portable(), 40, {}, {});
  for (int32_t token : {-1, 40}) {
    CHECK_REFUSED(Sampler(portable(), 40, {.bias = {{token, 1.0f}}}, {}));
    CHECK_REFUSED(Sampler(portable(), 40, {.stop_tokens = {token}}, {}));
    CHECK_REFUSED(Sampler(portable(), 40, {.repetition_penalty = 2}, {token}));
    CHECK_REFUSED(sampler.accept(token));
    CHECK_REFUSED(logprobs(portable(), logits, token, 1));
  }
  for (float temperature : {-1.0f, NAN})
    CHECK_REFUSED(Sampler(portable(), 40, {.temperature = temperature}, {}));
  CHECK_REFUSED(Sampler(portable(), 40, {.top_k = -1}, {}));
  CHECK_REFUSED(Sampler(portable(), 0, {}, {}));
  CHECK_REFUSED(sampler.pick(std::span(logits).first(39), 0));
  for (size_t words : {1, 3}) CHECK_REFUSED(sampler.pick(logits, 0, std::vector<int32_t>(words, -1)));
  CHECK_REFUSED(logprobs(portable(), logits, 0, -1));
  CHECK_REFUSED(guess_continuations(SuffixIndex(), 0, std::vector<float>(kFeatures - 1), 1, 1, 0));
}

}  // namespace
}  // namespace longstride::testing
