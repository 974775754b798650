// A model's forward pass as a list of ops, recorded once and replayed for every batch.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <limits>

#include "runtime/attention_plan.h"
#include "runtime/batch.h"
#include "runtime/low_rank.h"
#include "runtime/matrix.h"
#include "runtime/routing.h"

namespace longstride {

struct ExpertScratch;

// Some columns of a buffer.
struct View {
  int buffer;
  int start;
  int width;
};

// Which keys a query sees.
struct Reach {
  int window;     // positions, the query's own included
  int first = 0;  // earlier positions hold no keys
  // Every query of a span stands at the position before its chain's last, whatever its depth: the last that
  // the model has computed, when this program drafts for it.
  bool anchored = false;
  bool whole_grids = false;  // a query in a grid also sees the rest of that grid
};

// kernels.h has the formulas.
enum class Gate { silu, gelu, sigmoid, clamped_silu, identity };

// The matrices of one expert. `gate_up` is the gate's rows and then, from a new panel, the others.
struct Expert {
  std::shared_ptr<Matrix> gate_up;
  std::shared_ptr<Matrix> down;
  // Where the two differ in layout, this holds the others, in every expert of a layer, and `gate_up` the
  // gate.
  std::shared_ptr<Matrix> up = nullptr;
  std::vector<float> bias = {};  // empty, or the gate's, then up's, then down's
};

class Program {
 public:
  enum Phase { kMatmul, kAttention, kOther, kPhases };

  // The layers of `window_store`, if any, are numbered after those of `store`, and have page tables of their
  // own.
  Program(std::shared_ptr<Runtime> runtime, std::shared_ptr<KvStore> store, int max_rows, int max_wanted,
          int states = 0, std::shared_ptr<KvStore> window_store = nullptr);

  // A buffer has a row for each row of the batch or, if `narrowed`, for each wanted row.
  int add_buffer(int width, bool narrowed);

  // Each appends one op, which runs over the rows of `out`. All throw if the shapes disagree.
  void embed(std::shared_ptr<Matrix> table, View out);
  // The cosines, then the sines, of position * frequencies, times `magnitude`. With `axes`, each frequency
  // takes the row's position on one of `Row::axes`.
  void rotations(std::vector<float> frequencies, float magnitude, View out, bool anchored = false,
                 std::vector<int> axes = {});
  // Normalises each run of weight.size() columns by itself.
  void rms_norm(View x, std::vector<float> weight, float epsilon, View out);
  // Rotates the start of each head, which may be wider than the rotations.
  void rotate(View x, View rotations, int head_size, View out);
  // `out` covers the matrix's whole panels. `bias` is empty, or as wide as `out`. Each row gets those of the
  // `updates` that belong to its span's adapter.
  void linear(View x, std::shared_ptr<Matrix> matrix, std::vector<float> bias, View out,
              std::vector<Update> updates = {});
  void add(View a, View b, View out);
  void scale(View x, float factor, View out);
  // Multiplies by 1 + rate * log(1 + floor(position / period)).
  void scale_by_position(View x, float rate, int period, View out);
  void soft_cap(View x, float cap, View out);
  // A function of `gate`, times `up`. A gate of one column serves them all.
  void gated(View gate, View up, Gate function, View out);
  // Copies the first `size` of every `period` columns.
  void pick_columns(View x, int size, int period, View out);
  void narrow(View x, View out);

  void store_kv(View keys, View values, int layer);
  // `sinks` is empty, or has one more score for each head, which takes weight from the values.
  void attend(View queries, int layer, Reach reach, float scale, View out, std::vector<float> sinks = {});
  // Puts each row in its slot of a layer of plain vectors; fetches that of the slot which each row follows.
  void store_vector(View x, int layer);
  void previous_vector(int layer, View out);

  void layer_norm(View x, std::vector<float> weight, std::vector<float> bias, float epsilon, View out);
  void activate(View x, Activation function, View out);
  void scale_columns(View x, std::vector<float> factors, View out);
  // Adds to each row the row of `table` that its index names, as for learned positions.
  void add_table_rows(View x, View indices, std::vector<float> table, View out);
  // Attention with no cache, for spans that are whole sequences. A query sees so many positions `before` and
  // `after` its own. `bias` is empty, or [head][the query's position - the key's], with 0 in the middle.
  void attend_spans(View queries, View keys, View values, int head_size, float scale, int before, int after,
                    std::vector<float> bias, View out);
  // Each span's weighted sum of rows, or the maximum of those that have any weight, as its one wanted row.
  void pool(View x, View weights, bool maximum, View out);
  // Overwrites each row of `out` that lies in a grid with the same row of `vectors`.
  void place_pictures(View vectors, View out);
  // For a batch that is one grid, a wanted row for each square of it: the mean of its rows, or all of them.
  void merge_patches(View x, int side, bool mean, View out);
  void clamp(View x, float low, float high, View out);
  void shift_columns(View x, std::vector<float> shifts, View out);

  // A causal convolution of each column by itself. `weights` is [tap][column], oldest first.
  void convolve(View x, std::vector<float> weights, View out, bool then_silu = true);
  // The gated delta rule. For each value head, beta = sigmoid(b) and decay = exp(-exp(log_rate) * softplus(a
  // + bias)).
  void delta_rule(View queries, View keys, View values, View b, View a, std::vector<float> log_rates,
                  std::vector<float> biases, int key_size, View out);

  // The weighted sum of the experts that each row's scores route it to.
  void mix_experts(View x, View scores, Routing routing, std::vector<Expert> experts, Gate function,
                   View out);
  // Two output heads that score some tokens, and give the rest minus infinity. The first scores the leading
  // `common` panels and the span's shortlist. In the second, row i of the matrix is token `order[i]`, and
  // the rows fall into as many equal clusters as there are scores, of which the `chosen` best are scored.
  void shortlisted(View x, std::shared_ptr<Matrix> matrix, int common, View out);
  void clustered(View x, View scores, int chosen, std::shared_ptr<Matrix> matrix, std::vector<int32_t> order,
                 View out);

  // Returns false, with the outputs and the new cache slots undefined, once `abandon` has been called.
  bool run(std::vector<Span> spans);
  // From any thread: makes this and every later run return at its next op.
  void abandon() { abandoned_ = true; }

  // Advances a recurrent state over some of the draft nodes that it had in the last run, a path from the
  // root.
  void keep_path(int state, const std::vector<int32_t>& path);
  void copy_state(int from, int to);

  // A state as opaque bytes, for the disk cache. Any thread may call these, while a pass works on others.
  size_t state_bytes() const;
  void read_state(int state, std::span<uint8_t> out) const;
  void write_state(int state, std::span<const uint8_t> bytes);

  // Seconds that the last run spent in each phase.
  const std::array<double, kPhases>& seconds() const { return seconds_; }

  struct Rows {
    float* data;
    size_t stride;
    int width;
    int capacity;
    bool narrowed;

    float* operator[](int row) const { return data + row * stride; }
    int count(const Batch& batch) const {
      return int(narrowed ? batch.wanted_rows.size() : batch.rows.size());
    }
    const Row& source(const Batch& batch, int row) const {
      return batch.rows[narrowed ? batch.wanted_rows[row] : row];
    }
    int first(const Batch& batch, int span) const {
      return (narrowed ? batch.first_wanted : batch.first_rows)[span];
    }
    std::span<const AdaptedRows> adapted(const Batch& batch) const {
      return narrowed ? batch.adapted_wanted : batch.adapted_rows;
    }
    int count(const Span& span) const { return narrowed ? span.wanted : int(span.tokens.size()); }
  };
  Rows rows_of(View view) const;

 private:
  struct Op {
    Phase phase;
    std::function<void(const Batch&)> run;
  };
  struct Buffer {
    Memory memory;
    Rows rows;
  };
  struct Layer {
    const KvStore* store;
    int index;
    std::vector<int32_t> Span::* pages;

    HeadCache head(int number, const Span& span) const {
      return store->head(index, number, (span.*pages).data());
    }
  };
  // What one recurrent op carries for each sequence.
  struct Recurrence {
    Memory memory;
    size_t floats;
    // Applies the journal's entries for `nodes` of the last batch to a state.
    std::function<void(float* state, const std::vector<int>& nodes)> replay;

    float* operator[](int state) const { return reinterpret_cast<float*>(memory.get()) + state * floats; }
  };
  // A span's draft nodes, numbered through the batch.
  struct Nodes {
    int state;
    int first;
    int count;
  };
  static constexpr int kQueryBlocksPerTurn = 32;  // for each thread: see `in_turns`
  using Binary = void (*)(const float*, const float*, int, float*);

  void append(Phase phase, std::function<void(const Batch&)> run) { ops_.push_back({phase, std::move(run)}); }
  Rows rows_like(View view, const Rows& out) const;
  void elementwise(Binary kernel, View a, View b, View out);
  void prepare(const Matrix& matrix, const Rows& x, int rows);
  const uint8_t* next_panel(size_t product, int blocks, int item, int thread) const;
  Binary gate_kernel(Gate function) const;
  Layer layer_of(int number) const;
  void reserve_attention(size_t scratch_floats, size_t partial_floats);
  float* attention_scratch(int thread) const;
  Recurrence add_recurrence(size_t floats, decltype(Recurrence::replay) replay);
  void plan_recurrence(const Batch& batch);
  // Calls work(row) for each row, on several threads if the rows are wide enough to repay them.
  template <class Work>
  void for_rows(int rows, int width, const Work& work) {
    constexpr int kFloatsPerItem = 4096;  // about the microsecond that handing out an item costs
    const int each = ceil_div(kFloatsPerItem, width);
    runtime_->pool.run(ceil_div(rows, each), [&](int item, int) {
      for (int row = item * each; row < std::min(rows, (item + 1) * each); ++row) work(row);
    });
  }
  // Calls work(first, count) for runs of the items. One op over a picture's thousands of patches can take a
  // second, so a batch that large is cut into runs of `each`, between which other programs get their turn.
  template <class Work>
  void in_turns(const Batch& batch, int items, int each, const Work& work) {
    constexpr size_t kManyRows = 512;
    if (batch.rows.size() <= kManyRows) return work(0, items);
    for (int first = 0; first < items; first += each) {
      if (first > 0) runtime_->busy.give_way(Turns::Clock::now());
      work(first, std::min(each, items - first));
    }
  }

  std::shared_ptr<Runtime> runtime_;
  const Kernels& kernels_;
  std::shared_ptr<KvStore> store_;
  std::shared_ptr<KvStore> window_store_;
  int max_rows_;
  int max_wanted_;
  int states_;
  int vocabulary_ = std::numeric_limits<int>::max();
  std::vector<Buffer> buffers_;
  std::vector<Op> ops_;
  std::vector<std::shared_ptr<Matrix>> multiplied_;  // in the order that a pass reads them
  std::vector<uint8_t> prepared_;
  std::vector<float> shrunk_;  // the adapted rows of the product in hand, at their adapters' ranks
  AttentionPlan attention_plan_;
  Memory attention_scratch_;
  size_t scratch_floats_ = 0;  // for each thread
  Memory partials_;
  size_t partial_floats_ = 0;
  std::vector<Recurrence> recurrences_;
  std::vector<Nodes> nodes_;   // of each span in the last batch
  std::vector<int> branches_;  // for each of those nodes, which scratch copy of its span's state it advances
  Memory branch_scratch_;
  size_t branch_floats_ = 0;  // for each copy
  std::shared_ptr<ExpertScratch> expert_scratch_;
  std::array<double, kPhases> seconds_{};
  std::atomic<bool> abandoned_ = false;
};

}  // namespace longstride
