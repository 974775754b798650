// The table of single-threaded kernels that each instruction set fills in.
// Every entry gives the same bits on every instruction set, and each row's result depends on that row alone.
#pragma once

#include "layout.h"

namespace longstride {

// Up to 32 rows of a checkpoint's matrix: row-major, and possibly unaligned.
struct SourceRows {
  const uint8_t* data;
  Dtype dtype;
  int rows;
  int columns;
};

// One head of one sequence, in the paged cache.
struct HeadCache {
  uint8_t* base;  // this head's part of page 0
  size_t page_bytes;
  const int32_t* pages;  // the sequence's page table
  int head_size;
  KvFormat format;
};

// Slots [0, chain) hold a sequence in order. Slot chain + i holds draft node i, whose parent is an
// earlier node, or -1 for the end of the chain.
struct Query {
  const float* vector;
  float* output;
  int slot;
  int position;
  const float* sink = nullptr;  // a score with no value, which only adds to the softmax's denominator
  // A query that also sees some positions after its own stands at the last of them, this far ahead. Its
  // window still counts back from its own.
  int ahead = 0;
};

constexpr int kQueryBlock = 32;  // queries that share one read of the keys: their sums, 16 KB, stay in L1

// Attention sums each chunk of positions by itself, and then merges the chunks in order. So threads can share
// one head, and the answer depends on this size.
constexpr int kChunkSlots = 256;
constexpr int kChunkPages = kChunkSlots / kPageSlots;

struct AttentionTask {
  HeadCache cache;
  const Query* queries;  // in slot order
  int count;
  int chain;
  const int32_t* parents;
  int window;  // positions seen, the query's own included
  float scale;
  int first;  // earlier positions hold no keys
  int first_chunk;
  int end_chunk;
  // Null if those are all the chunks that the queries see, and their outputs are to be written. Otherwise
  // the place for each chunk's partial results, [chunk][query], which `merge_chunks` completes.
  float* partials = nullptr;
};

// The earliest position that a query at `position` sees.
LS_INLINE constexpr int first_seen(int position, int window, int first) {
  const int with_keys = first < position ? first : position;
  return with_keys > position - window ? with_keys : position - window + 1;
}

// Rows of floats that lie `stride` apart.
template <class Float>
struct Strided {
  Float* data;
  size_t stride;

  LS_INLINE Float* operator[](int row) const { return data + row * stride; }
};

// One head's attention for up to 32 consecutive queries of a whole sequence, with no cache.
struct SpanAttention {
  Strided<const float> queries;
  Strided<const float> keys;  // these two start at position 0
  Strided<const float> values;
  Strided<float> out;
  int head_size;
  int length;    // of the sequence
  int position;  // of the first query
  int count;
  int before;  // how far a query sees each way, in positions
  int after;
  float scale;
  const float* bias;  // if any, added to a score at [the query's position - the key's], for 32 queries
};

// Its softmax takes this many positions at a time, whose weights and values stay in L1. The answer depends on
// this size.
constexpr int kSpanChunk = 64;
LS_INLINE constexpr size_t span_scratch_floats(int head_size) {
  return (2 * size_t(head_size) + kSpanChunk) * kPanel;
}

enum class Activation { gelu, gelu_tanh, tanh, sigmoid };

// One token's update of up to 32 columns of a delta-net head's state, which is [key_size][32].
struct DeltaStep {
  const float* from;
  float* to;  // may be `from`
  const float* key;
  const float* query;
  int key_size;
  const float* value;
  int columns;
  float decay;
  float beta;
};

// One query's result over some chunks: weighted values, then the top score and the weights' total.
LS_INLINE constexpr size_t partial_floats(int head_size) { return size_t(round_up(head_size, kPanel)) + 16; }
// A chunk's draft nodes may lie in slots past its end.
LS_INLINE constexpr size_t score_stride(int nodes) {
  return size_t(kChunkSlots + round_up(nodes, kPageSlots)) +
         16;  // the extra line spreads rows over cache sets
}
// Each query has scores, a prepared vector, a chunk's result and the merged one. One more row holds scales.
LS_INLINE constexpr size_t attention_scratch_floats(int nodes, int head_size) {
  return (kQueryBlock + 1) * (score_stride(nodes) + 3 * partial_floats(head_size));
}

// Tokens rank by logit, with ties to the lower id.
struct Rank {
  float logit;
  int32_t token;
};

// The noise of one position, from which each token's follows.
struct NoiseKey {
  uint32_t first;
  uint32_t second;
};

// A 32-bit counter-based generator, for scalars and vectors alike. Each round is a bijection.
template <class Words>
LS_INLINE Words noise_bits(Words token, NoiseKey key) {
  Words x = (token ^ key.first) * 0x9E3779B1u;
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu + key.second;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  x = (x ^ (x >> 16)) * 0x27D4EB2Fu;
  return x ^ (x >> 15);
}

// An adapter's first matrix lies in blocks of this many ranks, each [columns / 16][rank][16].
constexpr int kShrinkRanks = 4, kShrinkInputs = 16;

struct Kernels {
  const char* name;

  // Returns false if a weight is not finite, or too large for the format.
  bool (*pack_panel)(const SourceRows& source, Format format, uint8_t* panel);
  // With an `order`, column i goes to out[order[i]], or nowhere if that is negative.
  void (*unpack_row)(const uint8_t* panel, Layout layout, int channel, int columns, const int32_t* order,
                     float* out);

  // Group g of `x` goes to out[g * stride].
  void (*quantize)(const float* x, int n, Format format, Activations* out, size_t stride);
  // Each writes out[row][32], for at most kRowBlock rows. `next_panel`, if any, is prefetched, and
  // must be readable for as many bytes as `panel`.
  void (*multiply_quantized)(const uint8_t* panel, Layout layout, int columns, const Activations* x, int rows,
                             float* out, size_t out_stride, const uint8_t* next_panel);
  // The same two for layouts with superblocks. The first quantises one of them.
  void (*quantize_super)(const float* x, Format format, SuperActivations* out);
  void (*multiply_super)(const uint8_t* panel, Format format, int columns, const SuperActivations* x,
                         int rows, float* out, size_t out_stride, const uint8_t* next_panel);
  // `x` is [group][row][32].
  void (*multiply_bf16)(const uint8_t* panel, int columns, const float* x, int rows, float* out,
                        size_t out_stride);
  // An adapter's products. The first writes out[row][4]: a block times each row, times `factor`. The second
  // adds to out[row][32] the product of x[row][rank] with a panel, which is [rank][32].
  void (*shrink)(const Half* block, int columns, float factor, const float* x, size_t x_stride, int rows,
                 float* out, size_t out_stride);
  void (*expand)(const Half* panel, int rank, const float* x, size_t x_stride, int rows, float* out,
                 size_t out_stride);

  void (*rms_norm)(const float* x, const float* weight, int n, float epsilon, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, int n, float epsilon,
                     float* out);
  void (*activate)(const float* x, Activation function, int n, float* out);
  // `rotation` is n / 2 cosines, then n / 2 sines. Element i pairs with i + n / 2.
  void (*rotate)(const float* x, const float* rotation, int n, float* out);
  void (*add)(const float* a, const float* b, int n, float* out);
  void (*multiply)(const float* a, const float* b, int n, float* out);
  void (*scale)(const float* x, float factor, int n, float* out);
  // cap * tanh(x / cap)
  void (*soft_cap)(const float* x, float cap, int n, float* out);
  // Each is a function of `gate`, times `up`: SiLU, GELU by its tanh formula, and the sigmoid.
  void (*swiglu)(const float* gate, const float* up, int n, float* out);
  void (*geglu)(const float* gate, const float* up, int n, float* out);
  void (*sigmoid_gate)(const float* gate, const float* up, int n, float* out);
  // gpt-oss's: gate * sigmoid(1.702 * gate) * (up + 1), with `gate` capped at 7 and `up` within 7 of zero.
  void (*clamped_swiglu)(const float* gate, const float* up, int n, float* out);
  // Saturates, as the cache does. `out` has room for whole vectors.
  void (*to_halves)(const float* x, int n, Half* out);
  void (*from_halves)(const Half* x, int n, float* out);

  // The sum over taps of inputs[tap][i] * weights[tap * stride + i], or the SiLU of that.
  void (*convolve)(const float* const* inputs, const float* weights, size_t stride, int taps, bool then_silu,
                   int n, float* out);
  // state = decay * state; state += key x beta * (value - key . state); out = query . state
  void (*delta_step)(const DeltaStep& step, float* out);

  // `scratch` has room for a partial result.
  void (*store_key_value)(const HeadCache& cache, int slot, const float* key, const float* value,
                          float* scratch);
  void (*attend)(const AttentionTask& task, float* scratch);
  // Writes one query's output from its partial results, which lie `stride` floats apart, and spoils them.
  void (*merge_chunks)(const HeadCache& cache, float* partials, size_t stride, int chunks,
                       const Query& query);
  void (*attend_span)(const SpanAttention& task, float* scratch);

  // NaN if any element is.
  float (*maximum)(const float* x, int n);
  // The first i >= from with x[i] >= threshold, or n.
  int (*find_at_least)(const float* x, int from, int n, float threshold);
  // weights = exp((logits - top) / temperature). Returns their sum.
  double (*weigh)(const float* logits, int n, float top, float temperature, float* weights);
  // The weight of the tokens that rank above `rank`.
  double (*weight_above)(const float* logits, const float* weights, int n, Rank rank);
  // The first token >= from with logit >= floor whose weight / uniform noise may exceed `best`, or n.
  int (*find_contender)(const float* logits, const float* weights, int from, int n, float floor, NoiseKey key,
                        float best);

  // Reads `bytes` as `streams` interleaved runs and does nothing else: the limit that decoding approaches.
  uint32_t (*read_memory)(const uint8_t* data, size_t bytes, int streams);
};

}  // namespace longstride
