#include "batches.h"
#include "kernels.h"

namespace ascend_llm {
namespace {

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
        x_(context.scratch.reserve(x.shape[0], x_stride_)) {}

  void run(const std::vector<Batch>& batches) const {
    context_.for_rows(end_of(batches), depth_, [&](int64_t row) { prepare(batches, row); });
    for_units(context_, batches, out_.shape[1],
              [&](const Unit& unit, const Unit& next) { multiply(unit, next); });
  }

 private:
  RowScale& scale_of(int64_t row) const {
    return *reinterpret_cast<RowScale*>(x_ + (row + 1) * x_stride_ - 2);
  }

  void prepare([[maybe_unused]] const std::vector<Batch>& batches, int64_t row) const {
    if constexpr (kIsInt8<T>) {
      const StaticInput* fixed = finish_.inputs;
      if (fixed) fixed += matrix_of_row(batches, row);
      scale_of(row) = math_.quantize_row(input_.at(row), input_.shape[1], fixed, x_ + row * x_stride_);
    } else {
      math_.prepare_row(input_.at(row), input_.shape[1], depth_, x_ + row * x_stride_);
    }
  }

  const T* panels_of(const Unit& unit) const {
    return weights_ +
           (unit.batch.matrix * panel_count_ + unit.group * kPanelsPerGroup) * depth_ * kPanelWidth;
  }

  void multiply(const Unit& unit, const Unit& next) const {
    const int64_t column = unit.group * kGroupWidth, width = width_of(unit, out_);
    PanelProduct<T> product{};
    product.x_stride = x_stride_;
    product.depth = depth_;
    product.panel_count = ceil_div(width, kPanelWidth);
    product.upcoming = panels_of(next);
    product.one_stream = context_.one_stream;
    for (int64_t p = 0; p < product.panel_count; ++p)
      product.panels[p] = panels_of(unit) + p * depth_ * kPanelWidth;
    fill_unit(unit, out_, [&](int64_t row, int64_t rows, float* out, int64_t out_stride) {
      product.x = x_ + row * x_stride_;
      product.rows = rows;
      product.out = out;
      product.out_stride = out_stride;
      math_.multiply(product);
    });
    if constexpr (kIsInt8<T>) {
      const Batch& batch = unit.batch;
      const int64_t first = batch.matrix * out_.shape[1] + column;
      const ColumnScales columns{finish_.scales + first,
                                 finish_.integer_bias ? finish_.integer_bias + first : nullptr};
      for (int64_t row = batch.first_row; row < batch.first_row + batch.rows; ++row)
        math_.scale_sums(columns, scale_of(row), width, out_.at(row) + column);
    }
    add_bias_and_divide(unit, finish_.bias, finish_.divisor, out_);
  }

  Context& context_;
  const std::conditional_t<kIsInt8<T>, Int8Products, Products<T>>& math_;
  const Tensor& input_;
  const T* weights_;
  const Finish finish_;
  const Output& out_;
  const int64_t depth_, x_stride_, panel_count_;
  float* const x_;
};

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
