// Usage: kernel_tests [--require INSTRUCTION_SET]... [PART_OF_A_TEST_NAME]
#include "tests/harness.h"

#include <unistd.h>

#include <csignal>
#include <cstdarg>
#include <cstdio>
#include <functional>
#include <string>

#include "runtime/isa.h"

namespace longstride::emulated_avx512 {
extern const Kernels kKernels;
}

namespace longstride::emulated_avxvnni {
extern const Kernels kKernels;
}

namespace longstride::testing {
namespace {

struct Test {
  std::string name;
  std::function<void()> body;
};

struct Failure {
  std::string message;
};

std::vector<Test>& all_tests() {
  static std::vector<Test> tests;
  return tests;
}

const char* current_test = "";
char current_case[256];

// A lost wake-up or a stuck latch must fail, not hang.
constexpr unsigned kDeadlockSeconds = 300;

void report_deadlock(int) {
  for (const char* text : {"FAILED ", current_test, ": it did not finish\n"}) {
    if (write(STDOUT_FILENO, text, std::strlen(text)) < 0) break;
  }
  _exit(1);
}

bool passes(const Test& test) {
  current_test = test.name.c_str();
  current_case[0] = 0;
  checks_made = 0;
  alarm(kDeadlockSeconds);
  std::string problem = "it checked nothing";
  try {
    test.body();
    if (checks_made > 0) return true;
  } catch (const Failure& failure) {
    problem = failure.message;
  } catch (const std::exception& error) {
    problem = std::string("it threw: ") + error.what();
  }
  std::printf("FAILED %s\n  %s\n", current_test, problem.c_str());
  if (current_case[0]) std::printf("  with %s\n", current_case);
  return false;
}

}  // namespace

long checks_made = 0;

const std::vector<const Kernels*>& instruction_sets() {
  static const std::vector<const Kernels*> sets = [] {
#ifdef __x86_64__
    __builtin_cpu_init();  // tests are added before main
#endif
    std::vector<const Kernels*> found = supported_kernels();
#ifdef __x86_64__
    if (found.size() > 1) found.push_back(&emulated_avxvnni::kKernels);  // the rest of it is real AVX2
    found.push_back(&emulated_avx512::kKernels);
#endif
    return found;
  }();
  return sets;
}

const Kernels& portable() { return kernels_named("portable"); }

bool add_test(const char* name, void (*body)()) {
  all_tests().push_back({name, body});
  return true;
}

bool add_test(const char* name, void (*body)(const Kernels&)) {
  for (const Kernels* kernels : instruction_sets()) {
    all_tests().push_back({std::string(name) + "/" + kernels->name, [=] { body(*kernels); }});
  }
  return true;
}

void fail(const char* file, int line, const char* condition) {
  throw Failure{std::string(file) + ":" + std::to_string(line) + ": " + condition};
}

void describe(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(current_case, sizeof current_case, format, arguments);
  va_end(arguments);
}

bool same_bits(std::span<const float> a, std::span<const float> b) {
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), [](float x, float y) { return same_bits(x, y); });
}

}  // namespace longstride::testing

int main(int count, char** arguments) {
  using namespace longstride::testing;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  std::signal(SIGALRM, report_deadlock);

  std::string sets, filter;
  for (const auto* kernels : instruction_sets()) sets.append(" ").append(kernels->name);
  std::printf("instruction sets:%s\n", sets.c_str());

  int passed = 0, failed = 0;
  for (int i = 1; i < count; ++i) {
    if (std::strcmp(arguments[i], "--require") != 0 || i + 1 == count) {
      filter = arguments[i];
      continue;
    }
    const std::string name = arguments[++i];
    if (std::none_of(instruction_sets().begin(), instruction_sets().end(),
                     [&](const auto* kernels) { return name == kernels->name; })) {
      std::printf("FAILED this processor does not run %s\n", name.c_str());
      ++failed;
    }
  }
  for (const Test& test : all_tests()) {
    if (test.name.find(filter) != std::string::npos) ++(passes(test) ? passed : failed);
  }
  std::printf("%d passed, %d failed\n", passed, failed);
  return passed == 0 || failed > 0;
}
