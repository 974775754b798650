#include "runtime/thread_pool.h"

#include <algorithm>
#include <bit>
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

ThreadPool::ThreadPool(int threads) {
  require(threads >= 1 && threads <= kMaxThreads, "threads must be between 1 and 1024");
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
    job_ = {job_.load().generation + 1, 0};
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

uint64_t ThreadPool::wasted_visits() const {
  uint64_t total = 0;
  for (const Share& share : shares_) total += share.wasted_visits;
  return total;
}

void ThreadPool::share_out(int items, const void* work, Call call) {
  work_ = work;
  call_ = call;
  // More items than the shares can count make several jobs.
  for (first_item_ = 0; first_item_ < items;) {
    const Job job{job_.load(std::memory_order_relaxed).generation + 1,
                  std::min(items - first_item_, kMaxShare * threads())};
    unfinished_.store(job.items, std::memory_order_relaxed);
    for (int first = 0; first < threads(); first += 64) {
      const int shares = std::clamp(std::min(job.items, threads()) - first, 0, 64);
      drained_[first / 64].store(shares < 64 ? ~uint64_t{0} << shares : 0, std::memory_order_relaxed);
    }
    job_ = job;
    if (sleepers_ > 0) {
      std::unique_lock{mutex_}.unlock();  // a worker is now either waiting, or yet to read the job
      wake_.notify_all();
    }
    help(job, 0);
    for (int waits = 0; unfinished_.load(std::memory_order_acquire) > 0; waits += waits < kSpins)
      relax(waits);
    first_item_ += job.items;
  }
}

// Does items of `owner`'s share until there are none, and returns how many.
int ThreadPool::drain(Job job, int owner, int thread) {
  const int begin = share_start(job.items, owner), size = share_start(job.items, owner + 1) - begin;
  std::atomic<Taken>& taken = shares_[owner].taken;
  for (int done = 0;;) {
    Taken seen = taken.load(std::memory_order_acquire), now = seen;
    if (seen.generation != job.generation) {
      // The share is untouched, or this thread is late and the job is over. A job with an untouched share
      // cannot end without changing it, so after this check the exchange below fails or is in time.
      if (job_.load(std::memory_order_acquire).generation != job.generation) return done;
      now = {job.generation, 0, 0};
    }
    if (now.front + now.back == size) return done;
    const int item = owner == thread ? now.front++ : size - ++now.back;
    if (!taken.compare_exchange_weak(seen, now, std::memory_order_acq_rel)) continue;
    if (now.front + now.back == size) {
      drained_[owner / 64].fetch_or(uint64_t{1} << owner % 64, std::memory_order_relaxed);
    }
    call_(work_, first_item_ + begin + item, thread);
    ++done;
  }
}

// The first share from `from` that may hold items, or threads().
int ThreadPool::next_open(int from) const {
  for (; from < threads(); from = (from | 63) + 1) {
    const uint64_t open = ~drained_[from / 64].load(std::memory_order_relaxed) >> from % 64;
    if (open) return std::min(from + std::countr_zero(open), threads());
  }
  return threads();
}

void ThreadPool::help(Job job, int thread) {
  int done = drain(job, thread, thread);
  for (const auto& [from, end] : {std::pair{thread + 1, threads()}, {0, thread}}) {
    for (int owner = next_open(from); owner < end; owner = next_open(owner + 1)) {
      if (job_.load(std::memory_order_relaxed).generation != job.generation) return;  // late, with none done
      const int stolen = drain(job, owner, thread);
      if (stolen == 0) shares_[thread].wasted_visits.fetch_add(1, std::memory_order_relaxed);
      done += stolen;
    }
  }
  if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
}

void ThreadPool::serve(int thread) {
  const StandardFloats floats;
  for (Job job{}; !stopping_; help(job, thread)) {
    const auto is_new = [&] { return job_.load().generation != job.generation; };
    const auto since = Clock::now();
    for (int waits = 0; !is_new(); ++waits) {
      relax(waits);
      if (waits >= kSpins && Clock::now() - since > kPatience) {
        std::unique_lock lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, is_new);
        --sleepers_;
      }
    }
    job = job_;
  }
}

}  // namespace longstride
