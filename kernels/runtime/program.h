// A model's forward pass as a list of ops, recorded once and replayed for every batch.
#pragma once

#include <array>
#include <functional>
#include <limits>

#include "runtime/batch.h"
#include "runtime/matrix.h"

namespace longstride {

// Some columns of a buffer.
struct View {
  int buffer;
  int start;
  int width;
};

class Program {
 public:
  enum Phase { kMatmul, kAttention, kOther, kPhases };

  Program(std::shared_ptr<Runtime> runtime, std::shared_ptr<KvStore> store, int max_rows, int max_wanted);

  // A buffer has a row for each row of the batch or, if `narrowed`, for each wanted row.
  int add_buffer(int width, bool narrowed);

  // Each appends one op, which runs over the rows of `out`. All throw if the shapes disagree.
  void embed(std::shared_ptr<Matrix> table, View out);
  // The cosines, then the sines, of position * frequencies, times `magnitude`.
  void rotations(std::vector<float> frequencies, float magnitude, View out);
  // Normalises each run of weight.size() columns by itself.
  void rms_norm(View x, std::vector<float> weight, float epsilon, View out);
  void rotate(View x, View rotations, View out);
  // `out` covers the matrix's whole panels. `bias` is empty, or as wide as `out`.
  void linear(View x, std::shared_ptr<Matrix> matrix, std::vector<float> bias, View out);
  void add(View a, View b, View out);
  void swiglu(View gate, View up, View out);
  void store_kv(View keys, View values, int layer);
  void attend(View queries, int layer, int window, float scale, View out);
  void narrow(View x, View out);

  // Returns false, with the outputs and the new cache slots undefined, once `abandon` has been called.
  bool run(std::vector<Span> spans);
  // From any thread: makes this and every later run return at its next op.
  void abandon() { abandoned_ = true; }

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
  struct QueryBlock {
    int span;
    int head;
    int first;  // queries count through a span's rows, and within a row through the heads of one group
    int count;
  };
  using Binary = void (*)(const float*, const float*, int, float*);

  void append(Phase phase, std::function<void(const Batch&)> run) { ops_.push_back({phase, std::move(run)}); }
  Rows rows_like(View view, const Rows& out) const;
  void elementwise(Binary kernel, View a, View b, View out);
  void prepare(const Matrix& matrix, const Rows& x, int rows);
  const uint8_t* next_panel(size_t product, int blocks, int item, int thread) const;
  void plan_attention(const Batch& batch, int heads, int group);
  // Calls work(row) for each row, on several threads if the rows are wide enough to repay them.
  template <class Work>
  void for_rows(int rows, int width, const Work& work);

  std::shared_ptr<Runtime> runtime_;
  const Kernels& kernels_;
  std::shared_ptr<KvStore> store_;
  int max_rows_;
  int max_wanted_;
  int vocabulary_ = std::numeric_limits<int>::max();
  std::vector<Buffer> buffers_;
  std::vector<Op> ops_;
  std::vector<std::shared_ptr<Matrix>> multiplied_;  // in the order that a pass reads them
  std::vector<uint8_t> prepared_;
  std::vector<QueryBlock> query_blocks_;
  Memory attention_scratch_;
  size_t scratch_floats_ = 0;  // for each thread
  std::array<double, kPhases> seconds_{};
  std::atomic<bool> abandoned_ = false;
};

}  // namespace longstride
