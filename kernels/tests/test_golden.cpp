// One answer on every processor and compiler. A new hash means that users' seeded outputs have changed.
#include <cfenv>

#include "runtime/sampler.h"
#include "tests/harness.h"
#include "tests/inputs.h"
#include "tests/model.h"
#include "tests/workbench.h"

namespace longstride::testing {
namespace {

constexpr struct {
  Format weights;
  KvFormat kv;
  uint64_t hash;
} kGolden[] = {
    {Format::q8, KvFormat::q8, 0xF90C3A8C75B7227Cu},   {Format::q4, KvFormat::q8, 0xE033DFBDABED8C4Du},
    {Format::bf16, KvFormat::q8, 0x273899479A1140DFu}, {Format::q8, KvFormat::f16, 0x77912497051BE21Du},
    {Format::q4, KvFormat::f16, 0x71F2269D9986612Bu},  {Format::bf16, KvFormat::f16, 0x114D3608257E0163u},
};

// A prompt, a tree, and then sampled decoding: every logit, pick and logprob.
uint64_t hash_of_generation(Model& model) {
  const Kernels& kernels = model.runtime->kernels;
  const std::vector<int32_t> pages = {7, 2, 9}, prompt = Random(39).tokens(55, Model::kVocabulary);
  const SamplerSettings settings{.seed = 0x0123456789ABCDEFu,
                                 .sample = 1,
                                 .bias = {{17, 1.5f}},
                                 .repetition_penalty = 1.2f,
                                 .frequency_penalty = 0.1f,
                                 .presence_penalty = 0.3f,
                                 .temperature = 0.8f,
                                 .top_k = 60,
                                 .top_p = 0.9f,
                                 .min_p = 0.01f};
  Sampler sampler(kernels, Model::kVocabulary, settings, prompt);
  Hash hash;
  const auto run = [&](const Span& span) {
    const std::vector<float> logits = model.run({span});
    for (float logit : logits) hash.add(logit);
    return std::vector<float>(logits.end() - Model::kVocabulary, logits.end());
  };

  run({prompt, 55, {}, pages, 55});
  std::vector<float> logits = run({{1, 2, 3, 4, 5}, 55, {-1, -1, 0, 1, 3}, pages, 5});
  model.store->keep_path(pages, 55, {1, 3, 4});
  for (int position = 58; position < 74; ++position) {
    const int32_t token = sampler.pick(logits, position);
    sampler.accept(token);
    hash.add(token);
    const Logprobs reported = logprobs(kernels, logits, token, 5);
    hash.add(reported.chosen);
    for (auto [other, logprob] : reported.top) {
      hash.add(other);
      hash.add(logprob);
    }
    logits = run({{token}, position + 1, {}, pages, 1});
  }
  return hash.value;
}

void check_golden_hashes(const Kernels& kernels, int threads) {
  uint64_t got[6];
  for (int i = 0; i < 6; ++i) {
    Model model(kernels, kGolden[i].weights, threads, kGolden[i].kv);
    got[i] = hash_of_generation(model);
  }
  describe("%d threads: %#018llx %#018llx %#018llx %#018llx %#018llx %#018llx", threads, 0ull + got[0],
           0ull + got[1], 0ull + got[2], 0ull + got[3], 0ull + got[4], 0ull + got[5]);
  for (int i = 0; i < 6; ++i) CHECK(got[i] == kGolden[i].hash);
}

TEST_EACH_SET(the_golden_hash_holds) {
  for (int threads : {1, 3}) check_golden_hashes(kernels, threads);
}

// Attention alone, on heads of a real size, over three chunks.
TEST_EACH_SET(the_golden_hash_of_a_long_context_holds) {
  constexpr int kSize = 128, kRows = 75, kPasses = 8;
  for (auto [kv, golden] : {std::pair<KvFormat, uint64_t>{KvFormat::q8, 0x855853949B9E44FCu},
                            {KvFormat::f16, 0x074BC1EFDE2CD00Fu}}) {
    Random random(41);
    const std::vector<int32_t> pages = random.permutation(ceil_div(kRows * kPasses, kPageSlots));
    Program program(std::make_shared<Runtime>(kernels, 3),
                    std::make_shared<KvStore>(std::vector<KvShape>{{1, kSize, kv}}, pages.size()), kRows, 1);
    const int x = program.add_buffer(4 * kSize, false);
    const View wanted{program.add_buffer(2 * kSize, true), 0, 2 * kSize};
    program.store_kv({x, 0, kSize}, {x, kSize, kSize}, 0);
    program.narrow({x, 2 * kSize, 2 * kSize}, wanted);
    const View out{program.add_buffer(2 * kSize, true), 0, 2 * kSize};
    program.attend(wanted, 0, {1 << 30}, 0.09f, out);
    std::vector<float> outputs;
    for (int pass = 1; pass <= kPasses; ++pass) {
      for (int row = 0; row < kRows; ++row) {
        std::copy_n(random.floats(4 * kSize, 3).data(), 4 * kSize, program.rows_of({x, 0, 4 * kSize})[row]);
      }
      CHECK(program.run({{std::vector<int32_t>(kRows), pass * kRows, {}, pages, 1}}));
      outputs.insert(outputs.end(), program.rows_of(out)[0], program.rows_of(out)[0] + 2 * kSize);
    }
    check_hash(outputs, golden);
  }
}

// What loading a library built with -ffast-math does to a thread, and to those that it starts.
class FlushToZero {
 public:
  FlushToZero() {
    std::fegetenv(&saved_);
#if defined(__x86_64__)
    __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);  // inputs and results
#elif defined(__aarch64__)
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    asm volatile("msr fpcr, %0" : : "r"(mode | 1 << 24));
#endif
  }
  ~FlushToZero() { std::fesetenv(&saved_); }

  static bool active() {
    volatile float subnormal = 0x1p-140f;
    return std::bit_cast<uint32_t>(subnormal + subnormal) == 0;
  }

 private:
  std::fenv_t saved_;
};

#if defined(__x86_64__) || defined(__aarch64__)

TEST_EACH_SET(the_golden_hash_holds_when_the_caller_flushes_to_zero) {
  const FlushToZero flushing;
  CHECK(FlushToZero::active());
  for (int threads : {1, 3}) check_golden_hashes(kernels, threads);
  CHECK(FlushToZero::active());
}

TEST_EACH_SET(subnormals_survive_when_the_caller_flushes_to_zero) {
  constexpr int kRows = 64, kWidth = 4096;
  const FlushToZero flushing;
  Program program(std::make_shared<Runtime>(kernels, 3),
                  std::make_shared<KvStore>(std::vector<KvShape>{{1, 2}}, 2), kRows, 1);
  const View x{program.add_buffer(kWidth, false), 0, kWidth};
  program.add(x, x, x);
  for (int row = 0; row < kRows; ++row) program.rows_of(x)[row][0] = 0x1p-140f;
  CHECK(program.run({{std::vector<int32_t>(kRows), kRows, {}, {0, 1}, 0}}));
  for (int row = 0; row < kRows; ++row) CHECK(same_bits(program.rows_of(x)[row][0], 0x1p-139f));

  const std::vector<float> logits = {0, 0x1p-140f};
  CHECK(Sampler(kernels, 2, {.temperature = 0}, {}).pick(logits, 0) == 1);
  CHECK(logprobs(kernels, logits, 0, 1).top[0].first == 1);
}

#endif

TEST_EACH_SET(the_golden_hash_holds_when_the_caller_rounds_upward) {
  Model model(kernels, kGolden[0].weights, 2);
  std::fesetround(FE_UPWARD);
  const uint64_t got = hash_of_generation(model);
  const int rounding = std::fegetround();
  std::fesetround(FE_TONEAREST);
  CHECK(got == kGolden[0].hash && rounding == FE_UPWARD);
}

}  // namespace
}  // namespace longstride::testing
