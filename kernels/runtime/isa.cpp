#include "runtime/isa.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace longstride {

namespace avx512 {
extern const Kernels kKernels;
}
namespace avxvnni {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace neon {
extern const Kernels kKernels;
}
namespace portable {
extern const Kernels kKernels;
}

namespace {

#if defined(__x86_64__)

constexpr uint64_t kStandardMode = 0x1F80;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(unsigned(mode)); }

// Not every supported compiler's __builtin_cpu_supports knows this one.
[[maybe_unused]] bool has_avx_vnni() {
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1);
}

std::vector<const Kernels*> vector_kernels() {
  std::vector<const Kernels*> found;
#ifndef LONGSTRIDE_SANITIZE
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    found.push_back(&avx512::kKernels);
  }
#endif
  // F16C came before AVX2 on both makers' processors.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifndef LONGSTRIDE_SANITIZE
    if (has_avx_vnni()) found.push_back(&avxvnni::kKernels);
#endif
    found.push_back(&avx2::kKernels);
  }
  return found;
}

#elif defined(__aarch64__)

constexpr uint64_t kStandardMode = 0;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }

std::vector<const Kernels*> vector_kernels() {
#ifdef __APPLE__
  int has_dot_product = 0;
  size_t size = sizeof has_dot_product;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_dot_product, &size, nullptr, 0);
#else
  const bool has_dot_product = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  if (!has_dot_product) return {};
  return {&neon::kKernels};
}

#else

constexpr uint64_t kStandardMode = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
std::vector<const Kernels*> vector_kernels() { return {}; }

#endif

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> found = vector_kernels();
  found.push_back(&portable::kKernels);
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

StandardFloats::StandardFloats() : saved_(float_mode()) { set_float_mode(kStandardMode); }
StandardFloats::~StandardFloats() { set_float_mode(saved_); }

}  // namespace longstride
