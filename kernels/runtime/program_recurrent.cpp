// Recurrent layers. A state only ever holds tokens that are certain.
//
// A span's chain advances its state in place. Draft nodes advance scratch copies, and leave their inputs in a
// journal, from which `keep_path` replays the accepted ones with the same kernels, and so to the same bits.
#include <cmath>
#include <cstring>

#include "runtime/exact_math.h"
#include "runtime/program.h"
#include "runtime/require.h"

namespace longstride {
namespace {

constexpr int kMaxTaps = 8;
constexpr int kChannelsPerItem = 512;

float* floats_of(const Memory& memory) { return reinterpret_cast<float*>(memory.get()); }

float sigmoid(float x) { return float(1 / (1 + exact::exp(-double(x)))); }

double softplus(double x) {
  if (std::isnan(x)) return x;
  const double decay = exact::exp(-std::abs(x));
  return std::max(x, 0.0) - exact::log_one_minus(decay / (1 + decay));
}

}  // namespace

Program::Recurrence Program::add_recurrence(size_t floats, decltype(Recurrence::replay) replay) {
  require(states_ > 0, "a recurrent op needs states");
  return recurrences_.emplace_back(
      Recurrence{reserve_memory(states_ * floats * sizeof(float)), floats, std::move(replay)});
}

void Program::plan_recurrence(const Batch& batch) {
  nodes_.clear();
  branches_.clear();
  std::vector<bool> written(states_);
  const auto claim = [&](int state) {
    require(state >= 0 && state < states_ && !written[state], "a state is out of range, or written twice");
    written[state] = true;
  };
  for (const Span& span : batch.spans) {
    claim(span.state);
    require(span.first_slot() <= span.chain, "recurrent layers need all of a tree in one pass");
    for (auto [length, state] : span.saves) {
      claim(state);
      require(length > span.first_slot() && length <= span.chain, "a save is outside its span");
    }
    const int first = int(branches_.size()), count = int(span.parents.size());
    nodes_.push_back({span.state, first, count});
    // A node's last child takes over its copy, so a chain of guesses needs only one.
    std::vector<int> last_children(count);
    for (int node = 0; node < count; ++node) {
      if (span.parents[node] >= 0) last_children[span.parents[node]] = node;
    }
    for (int node = 0, copies = 0; node < count; ++node) {
      const int parent = span.parents[node];
      branches_.push_back(parent >= 0 && last_children[parent] == node ? branches_[first + parent]
                                                                       : copies++);
    }
  }
}

void Program::keep_path(int state, const std::vector<int32_t>& path) {
  if (path.empty() || recurrences_.empty()) return;
  const std::lock_guard lock(runtime_->busy);
  const auto found =
      std::find_if(nodes_.begin(), nodes_.end(), [&](Nodes nodes) { return nodes.state == state; });
  require(found != nodes_.end(), "the state was not in the last run");
  std::vector<int> nodes;
  for (int32_t node : path) {
    require(node >= 0 && node < found->count, "a path names no node");
    nodes.push_back(found->first + node);
  }
  const StandardFloats floats;
  for (const Recurrence& recurrence : recurrences_) recurrence.replay(recurrence[state], nodes);
}

void Program::copy_state(int from, int to) {
  require(from >= 0 && from < states_ && to >= 0 && to < states_, "a state is out of range");
  const std::lock_guard lock(runtime_->busy);
  runtime_->pool.run(from == to ? 0 : int(recurrences_.size()), [&](int item, int) {
    std::copy_n(recurrences_[item][from], recurrences_[item].floats, recurrences_[item][to]);
  });
}

size_t Program::state_bytes() const {
  size_t floats = 0;
  for (const Recurrence& recurrence : recurrences_) floats += recurrence.floats;
  return floats * sizeof(float);
}

void Program::read_state(int state, std::span<uint8_t> out) const {
  require(state >= 0 && state < states_ && out.size() == state_bytes(), "no such state, or not its size");
  for (const Recurrence& recurrence : recurrences_) {
    std::memcpy(out.data(), recurrence[state], recurrence.floats * sizeof(float));
    out = out.subspan(recurrence.floats * sizeof(float));
  }
}

void Program::write_state(int state, std::span<const uint8_t> bytes) {
  require(state >= 0 && state < states_ && bytes.size() == state_bytes(), "no such state, or not its size");
  for (const Recurrence& recurrence : recurrences_) {
    std::memcpy(recurrence[state], bytes.data(), recurrence.floats * sizeof(float));
    bytes = bytes.subspan(recurrence.floats * sizeof(float));
  }
}

// The state is the last taps - 1 inputs, oldest first.
void Program::convolve(View x_view, std::vector<float> weights, View out_view, bool then_silu) {
  const Rows out = rows_of(out_view), x = rows_like(x_view, out);
  const size_t width = out.width;
  const int taps = int(weights.size() / width), kept = taps - 1,
            parts = ceil_div(out.width, kChannelsPerItem);
  require(!out.narrowed && x.width == out.width && x_view.buffer != out_view.buffer &&
              weights.size() % width == 0,
          "convolve: widths disagree");
  require(taps >= 2 && taps <= kMaxTaps, "convolve: there must be 2 to 8 taps");
  const Memory journal = reserve_memory(max_rows_ * width * sizeof(float));

  const Recurrence tails = add_recurrence(kept * width, [=](float* tail, const std::vector<int>& nodes) {
    for (int place = 0; place < kept; ++place) {
      const int from = place + int(nodes.size());
      std::copy_n(from < kept ? tail + from * width : floats_of(journal) + nodes[from - kept] * width, width,
                  tail + place * width);
    }
  });

  append(kOther, [=, this](const Batch& batch) {
    runtime_->pool.run(int(batch.spans.size()) * parts, [&](int item, int) {
      const int index = item / parts, at = item % parts * kChannelsPerItem;
      const int count = std::min(kChannelsPerItem, out.width - at);
      const Span& span = batch.spans[index];
      const int first = batch.first_rows[index], first_node = first + span.chain - span.first_slot();
      float* tail = tails[span.state] + at;
      for (int place = 0; place < kept && span.first_slot() == 0; ++place)
        std::fill_n(tail + place * width, count, 0.0f);

      const float* inputs[kMaxTaps];
      const auto look_back = [&](int row) {
        for (int tap = kept, cached = kept; tap >= 0; --tap) {
          inputs[tap] = row >= 0 ? x[row] + at : tail + --cached * width;
          if (row >= 0) row = batch.parent_row(row);
        }
      };
      const auto save = [&](int length, float* to) {
        look_back(first + length - 1 - span.first_slot());
        for (int place = 0; place < kept; ++place) std::copy_n(inputs[place + 1], count, to + place * width);
      };
      for (int row = first; row < first + int(span.tokens.size()); ++row) {
        look_back(row);
        kernels_.convolve(inputs, weights.data() + at, width, taps, then_silu, count, out[row] + at);
        if (row >= first_node) {
          std::copy_n(x[row] + at, count,
                      floats_of(journal) + (nodes_[index].first + row - first_node) * width + at);
        }
      }
      for (auto [length, state] : span.saves) save(length, tails[state] + at);
      if (first_node > first) save(span.chain, tail);
    });
  });
}

// The state is [value head][block of 32 columns][key][32]. Columns are independent, so a block stays in L1
// while every row of the span passes over it.
void Program::delta_rule(View queries_view, View keys_view, View values_view, View b_view, View a_view,
                         std::vector<float> log_rates, std::vector<float> biases, int key_size,
                         View out_view) {
  const Rows out = rows_of(out_view), queries = rows_like(queries_view, out),
             keys = rows_like(keys_view, out);
  const Rows values = rows_like(values_view, out), b = rows_like(b_view, out), a = rows_like(a_view, out);
  const int heads = b.width;
  require(!out.narrowed && key_size >= 1 && key_size <= 4096 && keys.width % key_size == 0 &&
              heads % (keys.width / key_size) == 0 && queries.width == keys.width &&
              values.width == out.width && out.width % heads == 0 && a.width == heads &&
              int(log_rates.size()) == heads && int(biases.size()) == heads,
          "delta_rule: widths disagree");
  const int value_size = out.width / heads, group = heads / (keys.width / key_size);
  const size_t block_floats = size_t(key_size) * kPanel,
               head_floats = ceil_div(value_size, kPanel) * block_floats;
  std::vector<double> rates;
  for (float log_rate : log_rates) rates.push_back(exact::exp(std::clamp(log_rate, -80.0f, 80.0f)));
  if (block_floats > branch_floats_) {
    branch_floats_ = block_floats;
    branch_scratch_ = reserve_memory(runtime_->pool.threads() * max_rows_ * block_floats * sizeof(float));
  }

  const Memory gates = reserve_memory(runtime_->pool.threads() * 2 * max_rows_ * sizeof(float));

  // For each node and head: the decay, beta, the key and the value.
  const size_t entry_floats = 2 + key_size + value_size;
  const Memory journal = reserve_memory(max_rows_ * heads * entry_floats * sizeof(float));
  const auto entry = [=](int node, int head) {
    return floats_of(journal) + (size_t(node) * heads + head) * entry_floats;
  };

  const Recurrence states =
      add_recurrence(heads * head_floats, [=, this](float* state, const std::vector<int>& nodes) {
        runtime_->pool.run(heads, [&](int head, int) {
          float* block = state + head * head_floats;
          for (int at = 0; at < value_size; at += kPanel, block += block_floats) {
            for (int node : nodes) {
              const float *noted = entry(node, head), *key = noted + 2;
              float unused[kPanel];
              kernels_.delta_step({block, block, key, key, key_size, key + key_size + at,
                                   std::min(kPanel, value_size - at), noted[0], noted[1]},
                                  unused);
            }
          }
        });
      });

  append(kOther, [=, this](const Batch& batch) {
    runtime_->pool.run(int(batch.spans.size()) * heads, [&](int item, int thread) {
      const int index = item / heads, head = item % heads, key_at = head / group * key_size;
      const Span& span = batch.spans[index];
      const int first = batch.first_rows[index], count = int(span.tokens.size());
      const int certain = span.chain - span.first_slot(), first_node = nodes_[index].first;
      const auto branch = [&](int node) {
        return floats_of(branch_scratch_) +
               (size_t(thread) * max_rows_ + branches_[first_node + node]) * branch_floats_;
      };

      float* decays = floats_of(gates) + size_t(thread) * 2 * max_rows_;
      float* betas = decays + max_rows_;
      for (int i = 0; i < count; ++i) {
        const int row = first + i;
        decays[i] = float(exact::exp(-rates[head] * softplus(double(a[row][head]) + biases[head])));
        betas[i] = sigmoid(b[row][head]);
        if (i < certain) continue;
        float* noted = entry(first_node + i - certain, head);
        noted[0] = decays[i];
        noted[1] = betas[i];
        std::copy_n(keys[row] + key_at, key_size, noted + 2);
        std::copy_n(values[row] + head * value_size, value_size, noted + 2 + key_size);
      }

      for (int at = 0; at < value_size; at += kPanel) {
        const size_t offset = head * head_floats + at / kPanel * block_floats;
        float* block = states[span.state] + offset;
        if (span.first_slot() == 0) std::fill_n(block, block_floats, 0.0f);
        for (int i = 0; i < count; ++i) {
          const int row = first + i, node = i - certain, column = head * value_size + at;
          const float* from = node >= 0 && span.parents[node] >= 0 ? branch(span.parents[node]) : block;
          kernels_.delta_step(
              {from, node >= 0 ? branch(node) : block, keys[row] + key_at, queries[row] + key_at, key_size,
               values[row] + column, std::min(kPanel, value_size - at), decays[i], betas[i]},
              out[row] + column);
          for (auto [length, state] : span.saves) {
            if (length == span.first_slot() + i + 1) std::copy_n(block, block_floats, states[state] + offset);
          }
        }
      }
    });
  });
}

}  // namespace longstride
