// The inner loops of all kernels, as a table of functions. arithmetic.cpp fills one table for each
// instruction set. Nothing here checks its arguments or starts threads: kernels/ does both.
//
// Every product is summed in ascending order along one chain for each output. Its bits therefore do not
// depend on which other rows or outputs share the call.
#pragma once

#include <type_traits>

#include "../core/numbers.h"

namespace ascend_llm {

// A matrix [outputs, depth] is stored as panels of 16 outputs, each [depth, 16] with depth padded to even.
// bfloat16 panels are [depth / 2, 16, 2], which is what the bfloat16 dot instruction reads. int8 panels are
// [depth / 4, 16, 4] likewise, with depth padded to a multiple of 4.
constexpr int64_t kPanelWidth = 16;
constexpr int64_t kPanelsPerGroup = 4;
constexpr int64_t kGroupWidth = kPanelWidth * kPanelsPerGroup;

template <class T>
constexpr bool kIsInt8 = std::is_same_v<T, int8_t>;
template <class T>
constexpr int64_t kDepthStep = kIsInt8<T> ? 4 : 2;
// How many of an output's weights lie side by side.
template <class T>
constexpr int64_t kInterleaved = kIsInt8<T> || std::is_same_v<T, BFloat16> ? kDepthStep<T> : 1;
constexpr int64_t kMaxInt8Depth = INT32_MAX / (128 * 128);  // so that no sum overflows

template <class T>
static inline int64_t panel_offset(int64_t output, int64_t depth_index) {
  const int64_t within = depth_index & (kInterleaved<T> - 1);
  return (depth_index - within) * kPanelWidth + output * kInterleaved<T> + within;
}

// out[rows, 16 * panel_count] = x[rows, depth] * transpose(panels)
template <class T>
struct PanelProduct {
  const float* x;  // rows written by prepare_row or quantize_row
  int64_t x_stride;
  int64_t rows;
  int64_t depth;  // padded
  const T* panels[kPanelsPerGroup];
  int64_t panel_count;
  float* out;
  int64_t out_stride;
  const T* upcoming;  // as many panels again, side by side, to fetch into the cache meanwhile
  bool one_stream;    // the panels lie side by side too, and few rows should read them one after another
};

// out[rows, width] += weights[rows, count] * values[slots[count], width]
template <class T>
struct WeightedSum {
  const float* weights;
  int64_t weights_stride;
  int64_t rows;
  const T* values;
  const int32_t* slots;
  const int32_t* upcoming_slots;  // as many again, to fetch into the cache meanwhile
  int64_t count;
  int64_t width;  // a multiple of 16
  float* out;
};

template <class T>
struct Products {
  // Copies count activations into the form that multiply reads, padded with zeros to depth.
  void (*prepare_row)(const float* x, int64_t count, int64_t depth, float* prepared);
  void (*multiply)(const PanelProduct<T>&);
  void (*add_weighted)(const WeightedSum<T>&);
};

struct StaticInput {
  float scale, offset;
};

struct RowScale {
  float scale;      // NaN if the row is not finite
  uint32_t excess;  // by which multiply's sums are too large
};

struct ColumnScales {
  const float* scales;
  const int32_t* integer_bias;  // or null
};

// backends/w8a8.py has the formulas.
struct Int8Products {
  // Without `fixed`, the row has its own scale. `prepared` must have room for count rounded up to 16, as
  // int16.
  RowScale (*quantize_row)(const float* x, int64_t count, const StaticInput* fixed, float* prepared);
  // Leaves the bits of int32 sums in `out`.
  void (*multiply)(const PanelProduct<int8_t>&);
  // Turns those into the results, in place.
  void (*scale_sums)(const ColumnScales&, RowScale, int64_t count, float* sums);
};

// 4-bit weights: (value - zero) * scale, with a zero and a scale for each group of an output's inputs. A
// panel holds scales [groups, 16], any zeros [groups, 16] as bytes, and from the next cache line on the
// values as [depth / 8, 16, 4] bytes. Byte j has input j of its eight in the low half, and input j + 4 in the
// high one.
enum class ScaleType { kFloat32, kFloat16, kBFloat16 };
constexpr int64_t kInt4Step = 8;
constexpr float kInt4Middle = 8;  // the zero, if none is stored

struct Int4Layout {
  int64_t depth, groups;
  ScaleType scale_type;
  int64_t zeros_at, values_at, panel_bytes;  // zeros_at is 0 without them
};

// Activations are rounded to int8 in blocks, each of which lies within a group. A prepared row is the int8
// values, and then one of these for each block.
struct BlockScale {
  float scale, sum;
};

// out[rows, 16 * panel_count] = x[rows, depth] * transpose(panels)
struct Int4Product {
  const Int4Layout& layout;
  int64_t block;
  const int8_t* x;
  int64_t x_stride;  // from one prepared row to the next
  int64_t terms;     // prepared rows for each row. Each holds what the ones before it rounded off
  int64_t rows;
  const int8_t* panels;
  int64_t panel_count;
  float* out;
  int64_t out_stride;
  const int8_t* upcoming;  // as many panels again, to fetch into the cache meanwhile
  bool one_stream;
};

struct Int4Products {
  int64_t longest_block;
  // With `peak`, all blocks share the scale for that magnitude. `rest` may be null, or x itself.
  void (*quantize_blocks)(const float* x, int64_t depth, int64_t block, const float* peak, int8_t* prepared,
                          float* rest);
  float (*finite_magnitude)(const float* x, int64_t count);
  void (*multiply)(const Int4Product&);
};

// A gated delta head's state [key size, value size] is stored as strips of [key size, 32], each of which
// stays in the L1 cache while it takes a run of tokens.
constexpr int64_t kStripWidth = 32;

struct DeltaToken {
  const float* key;
  int64_t key_size;
  float decay;
};

// Of some values: their sum, and how many they are.
struct Mass {
  double sum, count;
};

struct Arithmetic {
  const char* name;
  Products<float> float32;
  Products<Half> float16;
  Products<BFloat16> bfloat16;
  Int8Products int8;
  Int4Products int4;
  // out = x + scale * addend
  void (*add_scaled)(const float* x, const float* addend, float scale, int64_t count, float* out);
  void (*rms_norm)(const float* x, const float* weight, float epsilon, int64_t count, float* out);
  // out = silu(gate) * up
  void (*swiglu)(const float* gate, const float* up, int64_t count, float* out);
  // out = sigmoid(gate) * x
  void (*sigmoid_gate)(const float* gate, const float* x, int64_t count, float* out);
  // out = silu(the sum of rows[tap] * weights[tap]), with weights [width, count]
  void (*convolve)(const float* const* rows, const float* weights, int64_t width, int64_t count, float* out);
  // Of one strip: update = beta * (value - decay * key * state)
  void (*delta_update)(const float* state, const DeltaToken&, const float* value, float beta, float* update);
  // Of one strip: new_state = decay * state + outer(key, update); out = query * new_state. May work in place.
  void (*delta_write)(const float* state, const DeltaToken&, const float* update, const float* query,
                      float* new_state, float* out);
  // The largest value, or NaN if any is not finite.
  float (*finite_max)(const float* x, int64_t count);
  // out = exp((x - peak) * scale); returns the sum.
  float (*exp_and_sum)(const float* x, float peak, float scale, int64_t count, float* out);
  // Of the values that are at least `least`, which must be positive. Sums in float, so keep count small.
  Mass (*mass_from)(const float* x, int64_t count, float least);
  // Copies the values in [low, high), and returns how many they are. `out` must have room for count.
  int64_t (*collect)(const float* x, int64_t count, float low, float high, float* out);
};

static inline const Products<float>& products(const Arithmetic& table, float) { return table.float32; }
static inline const Products<Half>& products(const Arithmetic& table, Half) { return table.float16; }
static inline const Products<BFloat16>& products(const Arithmetic& table, BFloat16) { return table.bfloat16; }
static inline const Int8Products& products(const Arithmetic& table, int8_t) { return table.int8; }

}  // namespace ascend_llm
