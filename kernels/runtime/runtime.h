// What the programs of one engine share: an instruction set, threads, and memory for weights.
#pragma once

#include <mutex>

#include "runtime/isa.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"

namespace longstride {

struct Runtime {
  Runtime(const Kernels& kernels, int threads) : kernels(kernels), pool(threads) {}

  const Kernels& kernels;
  ThreadPool pool;
  Arena weights;
  std::mutex busy;  // held by whoever uses the pool or the arena
};

}  // namespace longstride
