// Runs numbered items on the calling thread and some workers.
//
// Each thread starts on its own contiguous share, so that it streams memory, and then takes items from
// the far end of the others'. A job ends when its items are done, not when all threads have arrived: a
// slow or descheduled worker holds up nothing but the one item in its hands.
//
// What a job costs each thread does not grow with their number. The caller announces it in one word, from
// which each share follows, and a bitmap leads idle threads straight to the shares that still hold items.
#pragma once

#include <array>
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

  // The first item of a thread's own share. With few items, the first threads have one each.
  int share_start(int items, int thread) const {
    if (items < threads()) return thread < items ? thread : items;
    return int((int64_t{items} * thread + threads() - 1) / threads());
  }

  // How often, since the pool began, a thread has looked into another's share and found it empty.
  uint64_t wasted_visits() const;

  // Calls work(item, thread) for each item in [0, items). One caller at a time; `work` must not throw.
  template <class Work>
  void run(int items, const Work& work) {
    if (items <= 1 || threads() == 1) {
      for (int item = 0; item < items; ++item) work(item, 0);
      return;
    }
    share_out(items, &work, [](const void* work, int item, int thread) {
      (*static_cast<const Work*>(work))(item, thread);
    });
  }

 private:
  using Call = void (*)(const void* work, int item, int thread);

  static constexpr size_t kApart = 128;  // processors fetch cache lines in pairs

  static constexpr int kMaxThreads = 1024;
  static constexpr int kMaxShare = 0xFFFF;

  struct Job {
    uint32_t generation;
    int items;
  };
  // What has been taken from the two ends of a share. Under another job's generation, nothing has.
  struct Taken {
    uint32_t generation;
    uint16_t front, back;
  };
  struct alignas(kApart) Share {
    alignas(8) std::atomic<Taken> taken{};
    std::atomic<uint64_t> wasted_visits{0};  // by its owner
  };

  void share_out(int items, const void* work, Call call);
  int drain(Job job, int owner, int thread);
  int next_open(int from) const;
  void help(Job job, int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  // Read only while holding an item, which keeps its job current.
  alignas(kApart) const void* work_ = nullptr;
  Call call_ = nullptr;
  int first_item_ = 0;
  alignas(8) std::atomic<Job> job_{};
  std::atomic<bool> stopping_{false};
  alignas(kApart) std::atomic<int> unfinished_{0};
  std::array<std::atomic<uint64_t>, kMaxThreads / 64> drained_{};  // a bit for each share
  alignas(kApart) std::atomic<int> sleepers_{0};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace longstride
