// Runs numbered items on the calling thread and some workers.
//
// Each thread starts on its own contiguous share, so that it streams memory, and then takes items from
// the far end of the others'. A job ends when its items are done, not when all threads have arrived: a
// slow or descheduled worker holds up nothing but the one item in its hands.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace longstride {

class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int threads() const { return int(shares_.size()); }

  // The first item of a thread's own share.
  int share_start(int items, int thread) const {
    return int((int64_t{items} * thread + threads() - 1) / threads());
  }

  // Calls work(item, thread) for each item in [0, items). One caller at a time; `work` must not throw.
  template <class Work>
  void run(int items, const Work& work) {
    if (items <= 1 || threads() == 1) {
      for (int item = 0; item < items; ++item) work(item, 0);
      return;
    }
    share_out(items, &work,
              [](const void* job, int item, int thread) { (*static_cast<const Work*>(job))(item, thread); });
  }

 private:
  using Call = void (*)(const void* job, int item, int thread);

  static constexpr size_t kApart = 128;  // processors fetch cache lines in pairs

  struct alignas(kApart) Share {
    std::atomic<uint64_t> range{0};  // the next item in the low half, the end in the high
    int take(bool from_end);         // -1 when empty
  };

  void share_out(int items, const void* job, Call call);
  void help(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  // Read only while holding an item, which keeps its job current.
  alignas(kApart) const void* job_ = nullptr;
  Call call_ = nullptr;
  std::atomic<uint32_t> generation_{0};
  std::atomic<bool> stopping_{false};
  alignas(kApart) std::atomic<int> unfinished_{0};
  alignas(kApart) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace longstride
