// Models that share a thread pool take turns on it, and each one's weights are freed by themselves.
#include <thread>

#include "runtime/runtime.h"
#include "tests/harness.h"

namespace longstride::testing {
namespace {

void wait_for_waiters(const Turns& holder, int count) {
  while (holder.waiting() < count) std::this_thread::yield();
}

TEST(turns_go_in_the_order_of_asking) {
  Turns::Queue queue;
  Turns first(queue), others(queue);
  std::vector<int> order;
  std::vector<std::thread> threads;
  first.lock();
  for (int id = 1; id <= 3; ++id) {
    threads.emplace_back([&, id] {
      const std::lock_guard lock(others);
      order.push_back(id);
    });
    wait_for_waiters(first, id);
  }
  first.unlock();
  first.lock();  // coming straight back does not jump the queue
  order.push_back(0);
  first.unlock();
  for (std::thread& thread : threads) thread.join();
  CHECK(order == std::vector<int>({1, 2, 3, 0}));
}

TEST(a_long_turn_gives_way_and_its_clock_leaves_out_the_wait) {
  constexpr auto kAway = std::chrono::milliseconds(20);
  Turns::Queue queue;
  Turns ours(queue), theirs(queue);
  bool they_ran = false;
  ours.lock();
  std::thread other([&] {
    const std::lock_guard lock(theirs);
    they_ran = true;
    wait_for_waiters(theirs, 1);
    std::this_thread::sleep_for(kAway);
  });
  wait_for_waiters(ours, 1);
  ours.give_way(queue.since);
  CHECK(!they_ran);

  const auto before = Turns::Clock::now();
  const double our_before = ours.clock();
  ours.give_way(queue.since + Turns::kSlice);
  const double our_seconds = ours.clock() - our_before;
  const std::chrono::duration<double> left_out =
      Turns::Clock::now() - before - std::chrono::duration<double>(our_seconds);
  CHECK(they_ran && left_out >= kAway);
  ours.unlock();
  other.join();
}

TEST(a_sibling_shares_the_threads_and_not_the_weights) {
  auto first = std::make_shared<Runtime>(portable(), 2);
  const auto second = first->sibling();
  CHECK(&first->pool == &second->pool);
  const std::weak_ptr<uint8_t> theirs = first->weights.take(100);
  const Memory ours = second->weights.take(100);
  first.reset();
  CHECK(theirs.expired());
  std::atomic<int> done = 0;
  second->pool.run(8, [&](int, int) { ++done; });
  CHECK(done == 8);
}

}  // namespace
}  // namespace longstride::testing
