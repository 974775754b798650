// A lock on the thread pool, which the models of one process get in the order that they asked for it.
//
// With a plain mutex, an engine that comes back within microseconds would keep the pool for ever.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>

namespace longstride {

// One model's side of the lock.
class Turns {
 public:
  using Clock = std::chrono::steady_clock;

  // Shorter than a reader notices, and long beside the 50 microseconds that a handover takes.
  static constexpr auto kSlice = std::chrono::milliseconds(4);

  struct Queue {
    std::mutex mutex;
    std::condition_variable moved;
    std::atomic<uint64_t> next{0};  // the ticket that the next to ask will get
    uint64_t serving = 0;
    Clock::time_point since;  // when the holder's turn began
  };

  explicit Turns(Queue& queue) : queue_(queue) {}

  void lock() {
    std::unique_lock lock(queue_.mutex);
    const uint64_t ticket = queue_.next++;
    const auto asked = Clock::now();
    queue_.moved.wait(lock, [&] { return queue_.serving == ticket; });
    queue_.since = Clock::now();
    waited_ += (queue_.since - asked).count();
  }

  void unlock() {
    const std::lock_guard lock(queue_.mutex);
    ++queue_.serving;
    queue_.moved.notify_all();
  }

  // How many are waiting behind the holder, who alone may ask.
  int waiting() const { return int(queue_.next.load(std::memory_order_relaxed) - queue_.serving - 1); }

  // Lets those who wait go first, if the holder has had its slice by `now`. Returns when the holder goes on.
  Clock::time_point give_way(Clock::time_point now) {
    if (waiting() == 0 || now - queue_.since < kSlice) return now;
    unlock();
    lock();
    return queue_.since;
  }

  // Seconds on a clock that leaves out this model's waits, so that its costs do not depend on the others'.
  double clock() const {
    return std::chrono::duration<double>(Clock::now().time_since_epoch() - Clock::duration(waited_)).count();
  }

 private:
  Queue& queue_;
  std::atomic<Clock::rep> waited_{0};
};

}  // namespace longstride
