// What the programs of one model share: an instruction set, threads, and memory for weights.
#pragma once

#include <memory>

#include "runtime/isa.h"
#include "runtime/memory.h"
#include "runtime/thread_pool.h"
#include "runtime/turns.h"

namespace longstride {

class Runtime {
  struct Shared {
    explicit Shared(int threads) : pool(threads) {}
    ThreadPool pool;
    Turns::Queue queue;
  };
  const std::shared_ptr<Shared> shared_;

 public:
  Runtime(const Kernels& kernels, int threads) : Runtime(kernels, std::make_shared<Shared>(threads)) {}

  // A runtime for another model. It takes turns on the same threads, and its weights are freed by themselves.
  std::shared_ptr<Runtime> sibling() const { return std::shared_ptr<Runtime>(new Runtime(kernels, shared_)); }

  const Kernels& kernels;
  ThreadPool& pool;
  Turns busy;  // held by whoever uses the pool
  Arena weights;

 private:
  Runtime(const Kernels& kernels, std::shared_ptr<Shared> shared)
      : shared_(std::move(shared)), kernels(kernels), pool(shared_->pool), busy(shared_->queue) {}
};

}  // namespace longstride
