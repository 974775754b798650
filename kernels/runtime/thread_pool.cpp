#include "runtime/thread_pool.h"

#include <chrono>

#include "runtime/isa.h"
#include "runtime/require.h"

namespace longstride {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to bridge the Python between two steps; an idle pool sleeps.
constexpr auto kPatience = std::chrono::milliseconds(1);
// Gaps between ops last microseconds. Past that, a waiting thread offers its core to others.
constexpr int kSpins = 512;

void relax(int waits) {
  if (waits >= kSpins) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace

int ThreadPool::Share::take(bool from_end) {
  uint64_t seen = range.load(std::memory_order_relaxed);
  while (uint32_t(seen) < uint32_t(seen >> 32)) {
    const uint64_t rest = from_end ? seen - (uint64_t{1} << 32) : seen + 1;
    if (range.compare_exchange_weak(seen, rest, std::memory_order_acquire, std::memory_order_relaxed)) {
      return int(from_end ? rest >> 32 : uint32_t(seen));
    }
  }
  return -1;
}

ThreadPool::ThreadPool(int threads) {
  require(threads >= 1 && threads <= 1024, "threads must be between 1 and 1024");
  shares_ = std::vector<Share>(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([=, this] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    ++generation_;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::share_out(int items, const void* job, Call call) {
  job_ = job;
  call_ = call;
  unfinished_.store(items, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); ++thread) {
    const uint64_t begin = share_start(items, thread), end = share_start(items, thread + 1);
    shares_[thread].range.store(end << 32 | begin, std::memory_order_release);
  }
  ++generation_;
  if (sleepers_ > 0) {
    std::unique_lock{mutex_}.unlock();  // a worker is now either waiting, or yet to read the generation
    wake_.notify_all();
  }
  help(0);
  for (int waits = 0; unfinished_.load(std::memory_order_acquire) > 0; waits += waits < kSpins) relax(waits);
}

void ThreadPool::help(int thread) {
  int done = 0;
  for (int other = 0; other < threads(); ++other) {
    Share& share = shares_[(thread + other) % threads()];
    for (int item; (item = share.take(other > 0)) >= 0; ++done) call_(job_, item, thread);
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  const StandardFloats floats;
  for (uint32_t seen = 0; !stopping_;) {
    const auto since = Clock::now();
    for (int waits = 0; generation_ == seen; ++waits) {
      relax(waits);
      if (waits >= kSpins && Clock::now() - since > kPatience) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, [&] { return generation_ != seen; });
        --sleepers_;
      }
    }
    seen = generation_;
    help(thread);
  }
}

}  // namespace longstride
