// The inner loops of all kernels, as a table of functions. arithmetic.cpp fills one table for each
// instruction set. Nothing here checks its arguments or starts threads: kernels/ does both.
//
// Every product is summed in ascending order along one chain for each output. Its bits therefore do not
// depend on which other rows or outputs share the call.
#pragma once

#include <type_traits>

#include "../numbers.h"

namespace ascend_llm {

// A matrix [outputs, depth] is stored as panels of 16 outputs, each [depth, 16] with depth padded to even.
// bfloat16 panels are [depth / 2, 16, 2], which is what the bfloat16 dot instruction reads.
constexpr int64_t kPanelWidth = 16;
constexpr int64_t kPanelsPerGroup = 4;
constexpr int64_t kGroupWidth = kPanelWidth * kPanelsPerGroup;

template <class T>
static inline int64_t panel_offset(int64_t output, int64_t depth_index) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return (depth_index & ~int64_t{1}) * kPanelWidth + output * 2 + (depth_index & 1);
  }
  return depth_index * kPanelWidth + output;
}

// out[rows, 16 * panel_count] = x[rows, depth] * transpose(panels)
template <class T>
struct PanelProduct {
  const float* x;  // rows written by prepare_row
  int64_t x_stride;
  int64_t rows;
  int64_t depth;  // even
  const T* panels[kPanelsPerGroup];
  int64_t panel_count;
  float* out;
  int64_t out_stride;
  const T* upcoming;  // as many panels again, side by side, to fetch into the cache meanwhile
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

// Of some values: their sum, and how many they are.
struct Mass {
  double sum, count;
};

struct Arithmetic {
  const char* name;
  Products<float> float32;
  Products<Half> float16;
  Products<BFloat16> bfloat16;
  // out = x + scale * addend
  void (*add_scaled)(const float* x, const float* addend, float scale, int64_t count, float* out);
  void (*rms_norm)(const float* x, const float* weight, float epsilon, int64_t count, float* out);
  // out = silu(gate) * up
  void (*swiglu)(const float* gate, const float* up, int64_t count, float* out);
  // The largest value, or NaN if any is not finite.
  float (*finite_max)(const float* x, int64_t count);
  // out = exp((x - peak) * scale); returns the sum.
  float (*exp_and_sum)(const float* x, float peak, float scale, int64_t count, float* out);
  // Of the values that are at least `least`, which must be positive. Sums in float, so keep count small.
  Mass (*mass_from)(const float* x, int64_t count, float least);
};

static inline const Products<float>& products(const Arithmetic& table, float) { return table.float32; }
static inline const Products<Half>& products(const Arithmetic& table, Half) { return table.float16; }
static inline const Products<BFloat16>& products(const Arithmetic& table, BFloat16) { return table.bfloat16; }

}  // namespace ascend_llm
