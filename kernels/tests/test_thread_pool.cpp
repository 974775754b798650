// The thread pool. Latches force each interleaving, so a fault is a wrong count or a deadlock.
#include <chrono>
#include <latch>

#include "runtime/thread_pool.h"
#include "tests/harness.h"
#include "tests/inputs.h"
#include "tests/model.h"

namespace longstride::testing {
namespace {

// Long enough for idle workers to fall asleep. If they have not, a test covers less but still passes.
void let_workers_sleep() { std::this_thread::sleep_for(std::chrono::milliseconds(10)); }

// The counters are plain, so ThreadSanitizer also checks that a job's writes reach its caller.
void check_each_item_runs_once(ThreadPool& pool, int items) {
  std::vector<int> runs(items), by_thread(pool.threads());
  pool.run(items, [&](int item, int thread) {
    ++runs[item];
    ++by_thread[thread];
  });
  int total = 0;
  for (int count : by_thread) total += count;
  CHECK(total == items && std::count(runs.begin(), runs.end(), 1) == items);
}

TEST(every_item_runs_once_under_stress_and_oversubscription) {
  const int too_many = std::min(4 * int(std::thread::hardware_concurrency()) + 9, 200);
  Random random(40);
  for (int threads : {1, 2, 3, too_many}) {
    ThreadPool pool(threads);
    for (int job = 0; job < 5000; ++job) {
      const int items = random.below(job % 50 ? 2 * threads + 2 : 3000);
      describe("%d threads, job %d, %d items", threads, job, items);
      check_each_item_runs_once(pool, items);
    }
  }
}

// Scanning every other share would waste threads * (threads - 1) visits on each of these jobs.
TEST(a_job_wastes_no_more_visits_on_more_threads) {
  constexpr int kJobs = 20;
  for (int threads : {2, 8, 64, 70}) {
    describe("%d threads", threads);
    ThreadPool pool(threads);
    for (int job = 0; job < kJobs; ++job) {
      std::latch everyone(threads);
      pool.run(threads, [&](int, int) { everyone.arrive_and_wait(); });
      for (int items : {2, 3 * threads}) check_each_item_runs_once(pool, items);
    }
    CHECK(pool.wasted_visits() <= uint64_t(3 * kJobs * threads));
  }
}

TEST(a_job_may_have_more_items_than_the_shares_can_count) {
  ThreadPool pool(2);
  for (int items : {2 * 65535, 2 * 65535 + 1, 300000}) check_each_item_runs_once(pool, items);
}

TEST(every_worker_wakes_after_sleeping) {
  constexpr int kThreads = 4;
  ThreadPool pool(kThreads);
  for (int round = 0; round < 60; ++round) {
    // The short pauses straddle the moment at which workers give up spinning.
    if (round % 10 == 0) let_workers_sleep();
    std::this_thread::sleep_for(std::chrono::microseconds(700 + 10 * round));
    std::latch everyone(kThreads);
    std::vector<int> items_taken(kThreads);
    pool.run(kThreads, [&](int, int thread) {
      ++items_taken[thread];
      everyone.arrive_and_wait();
    });
    CHECK(items_taken == std::vector<int>(kThreads, 1));
    check_each_item_runs_once(pool, 100);
  }
}

TEST(a_pool_stops_whether_new_busy_or_asleep) {
  for (int round = 0; round < 60; ++round) {
    ThreadPool pool(2 + round % 4);
    if (round % 3) check_each_item_runs_once(pool, 9);
    if (round % 20 == 1) let_workers_sleep();
  }
}

// Holds up the first worker to take an item until all the other items are done.
class Straggler {
 public:
  explicit Straggler(int items) : others_done_(items - 1) {}

  template <class Work>
  void do_item(const Work& work) {
    if (std::this_thread::get_id() != caller_ && !chosen_.exchange(true)) {
      held_.count_down();
      others_done_.wait();
      return work();
    }
    held_.wait();
    work();
    others_done_.count_down();
  }

  bool held_someone() const { return chosen_; }

 private:
  const std::thread::id caller_ = std::this_thread::get_id();
  std::atomic<bool> chosen_ = false;
  std::latch held_{1};
  std::latch others_done_;
};

TEST(the_others_take_a_held_workers_items) {
  constexpr int kItems = 100;
  for (int threads : {2, 3, 8}) {
    ThreadPool pool(threads);
    Straggler straggler(kItems);
    std::vector<int> runs(kItems), by_thread(threads);
    pool.run(kItems, [&](int item, int thread) {
      straggler.do_item([&] {
        ++runs[item];
        ++by_thread[thread];
      });
    });
    CHECK(runs == std::vector<int>(kItems, 1));
    CHECK(std::count(by_thread.begin() + 1, by_thread.end(), 1) >= 1);
  }
}

TEST(a_held_worker_does_not_change_the_logits) {
  static Straggler* straggler;
  static size_t logit_stride;
  Kernels held_up = *instruction_sets()[0];
  held_up.multiply_quantized = [](const uint8_t* panel, Layout layout, int columns, const Activations* x,
                                  int rows, float* out, size_t stride, const uint8_t* next_panel) {
    const auto work = [&] {
      instruction_sets()[0]->multiply_quantized(panel, layout, columns, x, rows, out, stride, next_panel);
    };
    stride == logit_stride ? straggler->do_item(work) : work();
  };
  const std::vector<int32_t> tokens = Random(41).tokens(9, Model::kVocabulary);
  const std::vector<float> expected = Model(portable(), Format::q8, 1).feed(tokens, 0, 9, {0});
  for (int threads : {2, 3}) {
    Straggler in_output_head(ceil_div(Model::kVocabulary, kPanel));
    Model model(held_up, Format::q8, threads);
    straggler = &in_output_head;
    logit_stride = model.program.rows_of(model.logits).stride;
    CHECK(same_bits(model.feed(tokens, 0, 9, {0}), expected));
    CHECK(in_output_head.held_someone());
  }
}

TEST(programs_that_share_a_pool_can_run_from_two_threads) {
  const std::vector<int32_t> tokens = Random(42).tokens(8, Model::kVocabulary);
  Model model(*instruction_sets()[0], Format::q8, 3);
  const std::vector<float> expected = model.feed(tokens, 0, 8, {0});

  constexpr int kRows = 8, kWidth = 4096, kRuns = 30;
  Program counter(model.runtime, model.store, kRows, 1);
  const View sum{counter.add_buffer(kWidth, false), 0, kWidth},
      one{counter.add_buffer(kWidth, false), 0, kWidth};
  counter.add(sum, one, sum);
  for (int row = 0; row < kRows; ++row) counter.rows_of(one)[row][0] = 1;
  std::thread other([&] {
    for (int run = 0; run < kRuns; ++run) counter.run({{tokens, kRows, {}, {1}, 0}});
  });
  bool unchanged = true;
  for (int run = 0; run < 5; ++run) unchanged &= same_bits(model.feed(tokens, 0, 2, {0}), expected);
  other.join();
  CHECK(unchanged);
  for (int row = 0; row < kRows; ++row) CHECK(counter.rows_of(sum)[row][0] == kRuns);
}

}  // namespace
}  // namespace longstride::testing
