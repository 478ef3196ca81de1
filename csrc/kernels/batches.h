// What all matrix products share: which rows meet which matrix, and how that work goes to the threads.
#pragma once

#include <vector>

#include "context.h"

namespace ascend_llm {

// Consecutive rows that meet one matrix.
struct Batch {
  int64_t matrix, first_row, rows;
};

inline int64_t end_of(const std::vector<Batch>& batches) {
  return batches.empty() ? 0 : batches.back().first_row + batches.back().rows;
}

inline void expect_rows(const Tensor& x, const Output& out) {
  x.expect("x", DType::kFloat32, {kAny, kAny});
  out.expect("out", DType::kFloat32, {x.shape[0], kAny});
}

inline std::vector<Batch> batches_of(const Tensor& counts, int64_t experts, int64_t rows) {
  counts.expect("counts", DType::kInt64, {experts});
  std::vector<Batch> batches;
  for (int64_t expert = 0, row = 0; expert < experts; ++expert) {
    const int64_t count = counts.at<int64_t>()[expert];
    require(count >= 0 && count <= rows - row, "counts[", expert, "] is ", count, ", but ", rows - row,
            " rows of x are left");
    if (count) batches.push_back({expert, row, count});
    row += count;
  }
  return batches;
}

inline void zero_rows_after(const std::vector<Batch>& batches, const Output& out) {
  for (int64_t row = end_of(batches); row < out.shape[0]; ++row) std::fill_n(out.at(row), out.shape[1], 0.f);
}

inline int64_t matrix_of_row(const std::vector<Batch>& batches, int64_t row) {
  const auto is_before = [&](const Batch& batch) { return batch.first_row + batch.rows <= row; };
  return std::partition_point(batches.begin(), batches.end(), is_before)->matrix;
}

// The unit of work is one batch against one group of panels.
struct Unit {
  const Batch& batch;
  int64_t group;
};

// Calls body(unit, the next one). A task is a run of units, so that it can fetch the next unit's weights
// while it multiplies. Runs shrink towards the end, to finish together.
template <class Body>
void for_units(Context& context, const std::vector<Batch>& batches, int64_t outputs, const Body& body) {
  const int64_t groups = ceil_div(outputs, kGroupWidth), units = batches.size() * groups;
  std::vector<int64_t> borders = {0};
  while (borders.back() < units) {
    borders.push_back(borders.back() + ceil_div(units - borders.back(), 2 * context.pool.threads()));
  }
  const auto unit_at = [&](int64_t index) { return Unit{batches[index / groups], index % groups}; };
  context.pool.run(borders.size() - 1, [&](int64_t task, int) {
    for (int64_t index = borders[task]; index < borders[task + 1]; ++index) {
      body(unit_at(index), unit_at(std::min(index + 1, borders[task + 1] - 1)));
    }
  });
}

inline int64_t width_of(const Unit& unit, const Output& out) {
  return std::min(kGroupWidth, out.shape[1] - unit.group * kGroupWidth);
}

// Calls multiply(first row, rows, where to, its stride). Tiles store whole panels, so a ragged last panel
// goes through a buffer.
template <class Multiply>
void fill_unit(const Unit& unit, const Output& out, const Multiply& multiply) {
  const int64_t column = unit.group * kGroupWidth, width = width_of(unit, out), first = unit.batch.first_row;
  if (width % kPanelWidth == 0)
    return multiply(first, unit.batch.rows, out.at(first) + column, out.strides[0]);
  constexpr int64_t kBufferRows = 24;
  float buffer[kBufferRows][kGroupWidth];
  for (int64_t done = 0; done < unit.batch.rows; done += kBufferRows) {
    const int64_t rows = std::min(kBufferRows, unit.batch.rows - done);
    multiply(first + done, rows, buffer[0], kGroupWidth);
    for (int64_t r = 0; r < rows; ++r) std::copy_n(buffer[r], width, out.at(first + done + r) + column);
  }
}

inline void add_bias_and_divide(const Unit& unit, const float* bias, float divisor, const Output& out) {
  if (!bias && divisor == 1) return;
  const int64_t column = unit.group * kGroupWidth, width = width_of(unit, out);
  for (int64_t row = 0; row < unit.batch.rows; ++row) {
    float* values = out.at(unit.batch.first_row + row) + column;
    for (int64_t i = 0; i < width; ++i) values[i] = (values[i] + (bias ? bias[column + i] : 0)) / divisor;
  }
}

}  // namespace ascend_llm
