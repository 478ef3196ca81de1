#include <vector>

#include "kernels.h"

namespace ascend_llm {
namespace {

// Consecutive rows that meet one matrix.
struct Batch {
  int64_t matrix, first_row, rows;
};

int64_t end_of(const std::vector<Batch>& batches) {
  return batches.empty() ? 0 : batches.back().first_row + batches.back().rows;
}

// What follows the product. The first three are for int8, and have a row for each matrix.
struct Finish {
  const float* scales = nullptr;
  const int32_t* integer_bias = nullptr;
  const StaticInput* inputs = nullptr;
  const float* bias = nullptr;
  float divisor = 1;
};

template <class T>
class Matmul {
 public:
  Matmul(Context& context, const Tensor& x, const Tensor& panels, const Finish& finish, const Output& out)
      : context_(context),
        math_(products(context.math, T{})),
        input_(x),
        weights_(panels.at<T>()),
        finish_(finish),
        out_(out),
        depth_(round_up(x.shape[1], kDepthStep<T>)),
        // An odd number of cache lines keeps the rows of a tile in different cache sets. A quantised row
        // has its scale in its last line.
        x_stride_(((kIsInt8<T> ? ceil_div(depth_, 32) + 1 : ceil_div(depth_, 16)) | 1) * 16),
        panel_count_(ceil_div(out.shape[1], kPanelWidth)),
        groups_(ceil_div(panel_count_, kPanelsPerGroup)),
        x_(context.scratch.reserve(x.shape[0], x_stride_)) {}

  // The unit of work is one batch against one group of panels. A task is a run of units, so that it can
  // fetch the next unit's weights while it multiplies. Runs shrink towards the end, to finish together.
  void run(const std::vector<Batch>& batches) const {
    context_.for_rows(end_of(batches), depth_, [&](int64_t row) { prepare(batches, row); });
    const int64_t units = batches.size() * groups_;
    std::vector<int64_t> borders = {0};
    while (borders.back() < units) {
      borders.push_back(borders.back() + ceil_div(units - borders.back(), 2 * context_.pool.threads()));
    }
    context_.pool.run(borders.size() - 1, [&](int64_t task, int) {
      for (int64_t unit = borders[task]; unit < borders[task + 1]; ++unit) {
        const int64_t next = std::min(unit + 1, borders[task + 1] - 1);
        multiply_group(batches[unit / groups_], unit % groups_,
                       group_at(batches[next / groups_], next % groups_));
      }
    });
  }

 private:
  RowScale& scale_of(int64_t row) const {
    return *reinterpret_cast<RowScale*>(x_ + (row + 1) * x_stride_ - 2);
  }

  void prepare([[maybe_unused]] const std::vector<Batch>& batches, int64_t row) const {
    if constexpr (kIsInt8<T>) {
      const auto is_before = [&](const Batch& batch) { return batch.first_row + batch.rows <= row; };
      const StaticInput* fixed = finish_.inputs;
      if (fixed) fixed += std::partition_point(batches.begin(), batches.end(), is_before)->matrix;
      scale_of(row) = math_.quantize_row(input_.at(row), input_.shape[1], fixed, x_ + row * x_stride_);
    } else {
      math_.prepare_row(input_.at(row), input_.shape[1], depth_, x_ + row * x_stride_);
    }
  }

  const T* group_at(const Batch& batch, int64_t group) const {
    return weights_ + (batch.matrix * panel_count_ + group * kPanelsPerGroup) * depth_ * kPanelWidth;
  }

  void multiply_group(const Batch& batch, int64_t group, const T* upcoming) const {
    const int64_t column = group * kGroupWidth, width = std::min(kGroupWidth, out_.shape[1] - column);
    const int64_t end_row = batch.first_row + batch.rows;
    PanelProduct<T> product{};
    product.x_stride = x_stride_;
    product.depth = depth_;
    product.panel_count = ceil_div(width, kPanelWidth);
    product.upcoming = upcoming;
    product.one_stream = context_.one_stream;
    for (int64_t p = 0; p < product.panel_count; ++p) {
      product.panels[p] = group_at(batch, group) + p * depth_ * kPanelWidth;
    }

    // Tiles store whole panels, so a ragged last panel goes through a buffer.
    constexpr int64_t kBufferRows = 24;
    float buffer[kBufferRows][kGroupWidth];
    const bool ragged = width % kPanelWidth != 0;
    for (int64_t row = batch.first_row; row < end_row; row += product.rows) {
      product.x = x_ + row * x_stride_;
      product.rows = ragged ? std::min(kBufferRows, end_row - row) : batch.rows;
      product.out = ragged ? buffer[0] : out_.at(row) + column;
      product.out_stride = ragged ? kGroupWidth : out_.strides[0];
      math_.multiply(product);
      for (int64_t r = 0; ragged && r < product.rows; ++r)
        std::copy_n(buffer[r], width, out_.at(row + r) + column);
    }

    if constexpr (kIsInt8<T>) {
      const int64_t first = batch.matrix * out_.shape[1] + column;
      const ColumnScales columns{finish_.scales + first,
                                 finish_.integer_bias ? finish_.integer_bias + first : nullptr};
      for (int64_t row = batch.first_row; row < end_row; ++row)
        math_.scale_sums(columns, scale_of(row), width, out_.at(row) + column);
    }
    const float *bias = finish_.bias, divisor = finish_.divisor;
    if (!bias && divisor == 1) return;
    for (int64_t row = batch.first_row; row < end_row; ++row) {
      float* values = out_.at(row) + column;
      for (int64_t i = 0; i < width; ++i) values[i] = (values[i] + (bias ? bias[column + i] : 0)) / divisor;
    }
  }

  Context& context_;
  const std::conditional_t<kIsInt8<T>, Int8Products, Products<T>>& math_;
  const Tensor& input_;
  const T* weights_;
  const Finish finish_;
  const Output& out_;
  const int64_t depth_, x_stride_, panel_count_, groups_;
  float* const x_;
};

void expect_rows(const Tensor& x, const Output& out) {
  x.expect("x", DType::kFloat32, {kAny, kAny});
  out.expect("out", DType::kFloat32, {x.shape[0], kAny});
}

std::vector<Batch> batches_of(const Tensor& counts, int64_t experts, int64_t rows) {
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

void zero_rows_after(const std::vector<Batch>& batches, const Output& out) {
  for (int64_t row = end_of(batches); row < out.shape[0]; ++row) std::fill_n(out.at(row), out.shape[1], 0.f);
}

Finish with_bias(Finish finish, const OptionalTensor& bias, float divisor, const Output& out) {
  if (bias) bias->expect("bias", DType::kFloat32, {out.shape[1]});
  finish.bias = bias ? bias->at() : nullptr;
  finish.divisor = divisor;
  return finish;
}

Finish int8_finish(const Tensor& x, const Tensor& scales, const OptionalTensor& integer_bias,
                   const OptionalTensor& input, Shape for_outputs, Shape for_input) {
  require(x.shape[1] <= kMaxInt8Depth, "an int8 row has ", x.shape[1], " values; the limit is ",
          kMaxInt8Depth);
  scales.expect_contiguous("scales", DType::kFloat32, for_outputs);
  if (integer_bias) integer_bias->expect_contiguous("integer_bias", DType::kInt32, for_outputs);
  if (input) input->expect_contiguous("input", DType::kFloat32, for_input);
  return {scales.at(), integer_bias ? integer_bias->at<int32_t>() : nullptr,
          input ? input->at<StaticInput>() : nullptr};
}

}  // namespace

void linear(Context& context, Tensor x, Tensor panels, OptionalTensor bias, float divisor, Output out) {
  expect_rows(x, out);
  panels.expect_contiguous("panels", panels.dtype,
                           {ceil_div(out.shape[1], kPanelWidth), round_up(x.shape[1], 2), kPanelWidth});
  const Finish finish = with_bias({}, bias, divisor, out);
  with_float_type("panels", panels, [&](auto zero) {
    Matmul<decltype(zero)>(context, x, panels, finish, out).run({{0, 0, x.shape[0]}});
  });
}

void grouped_matmul(Context& context, Tensor x, Tensor panels, Tensor counts, Output out) {
  expect_rows(x, out);
  panels.expect_contiguous("panels", panels.dtype,
                           {kAny, ceil_div(out.shape[1], kPanelWidth), round_up(x.shape[1], 2), kPanelWidth});
  const std::vector<Batch> batches = batches_of(counts, panels.shape[0], x.shape[0]);
  with_float_type("panels", panels,
                  [&](auto zero) { Matmul<decltype(zero)>(context, x, panels, {}, out).run(batches); });
  zero_rows_after(batches, out);
}

void int8_linear(Context& context, Tensor x, Tensor panels, Tensor scales, OptionalTensor integer_bias,
                 OptionalTensor input, OptionalTensor bias, float divisor, Output out) {
  expect_rows(x, out);
  panels.expect_contiguous("panels", DType::kInt8,
                           {ceil_div(out.shape[1], kPanelWidth), round_up(x.shape[1], 4), kPanelWidth});
  const Finish finish = int8_finish(x, scales, integer_bias, input, {out.shape[1]}, {2});
  Matmul<int8_t>(context, x, panels, with_bias(finish, bias, divisor, out), out).run({{0, 0, x.shape[0]}});
}

void int8_grouped_matmul(Context& context, Tensor x, Tensor panels, Tensor scales,
                         OptionalTensor integer_bias, OptionalTensor input, Tensor counts, Output out) {
  expect_rows(x, out);
  panels.expect_contiguous("panels", DType::kInt8,
                           {kAny, ceil_div(out.shape[1], kPanelWidth), round_up(x.shape[1], 4), kPanelWidth});
  const int64_t experts = panels.shape[0];
  const Finish finish = int8_finish(x, scales, integer_bias, input, {experts, out.shape[1]}, {experts, 2});
  const std::vector<Batch> batches = batches_of(counts, experts, x.shape[0]);
  Matmul<int8_t>(context, x, panels, finish, out).run(batches);
  zero_rows_after(batches, out);
}

}  // namespace ascend_llm
