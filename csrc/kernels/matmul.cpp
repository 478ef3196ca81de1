#include <vector>

#include "kernels.h"

namespace ascend_llm {
namespace {

// Consecutive rows that meet one matrix.
struct Batch {
  int64_t matrix, first_row, rows;
};

template <class T>
class Matmul {
 public:
  Matmul(Context& context, const Tensor& x, const Tensor& panels, const Output& out, const float* bias,
         float divisor)
      : context_(context),
        math_(products(context.math, T{})),
        weights_(panels.at<T>()),
        out_(out),
        bias_(bias),
        divisor_(divisor),
        depth_(round_up(x.shape[1], 2)),
        // An odd number of cache lines keeps the rows of a tile in different cache sets.
        x_stride_((ceil_div(depth_, 16) | 1) * 16),
        panel_count_(ceil_div(out.shape[1], kPanelWidth)),
        groups_(ceil_div(panel_count_, kPanelsPerGroup)),
        x_(context.scratch.reserve(x.shape[0], x_stride_)) {
    context.for_rows(x.shape[0], depth_, [&](int64_t row) {
      math_.prepare_row(x.at(row), x.shape[1], depth_, x_ + row * x_stride_);
    });
  }

  // The unit of work is one batch against one group of panels. A task is a run of units, so that it can
  // fetch the next unit's weights while it multiplies. Runs shrink towards the end, to finish together.
  void run(const std::vector<Batch>& batches) const {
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

    if (!bias_ && divisor_ == 1) return;
    for (int64_t row = batch.first_row; row < end_row; ++row) {
      float* values = out_.at(row) + column;
      for (int64_t i = 0; i < width; ++i)
        values[i] = (values[i] + (bias_ ? bias_[column + i] : 0)) / divisor_;
    }
  }

  Context& context_;
  const Products<T>& math_;
  const T* weights_;
  const Output& out_;
  const float* bias_;
  const float divisor_;
  const int64_t depth_, x_stride_, panel_count_, groups_;
  float* const x_;
};

void expect_rows(const Tensor& x, const Output& out) {
  x.expect("x", DType::kFloat32, {kAny, kAny});
  out.expect("out", DType::kFloat32, {x.shape[0], kAny});
}

}  // namespace

void linear(Context& context, Tensor x, Tensor panels, OptionalTensor bias, float divisor, Output out) {
  expect_rows(x, out);
  panels.expect_contiguous("panels", panels.dtype,
                           {ceil_div(out.shape[1], kPanelWidth), round_up(x.shape[1], 2), kPanelWidth});
  if (bias) bias->expect("bias", DType::kFloat32, {out.shape[1]});
  with_float_type("panels", panels, [&](auto zero) {
    Matmul<decltype(zero)>(context, x, panels, out, bias ? bias->at() : nullptr, divisor)
        .run({{0, 0, x.shape[0]}});
  });
}

void grouped_matmul(Context& context, Tensor x, Tensor panels, Tensor counts, Output out) {
  expect_rows(x, out);
  panels.expect_contiguous("panels", panels.dtype,
                           {kAny, ceil_div(out.shape[1], kPanelWidth), round_up(x.shape[1], 2), kPanelWidth});
  counts.expect("counts", DType::kInt64, {panels.shape[0]});
  std::vector<Batch> batches;
  int64_t row = 0;
  for (int64_t expert = 0; expert < counts.shape[0]; ++expert) {
    const int64_t count = counts.at<int64_t>()[expert];
    require(count >= 0 && count <= x.shape[0] - row, "counts[", expert, "] is ", count, ", but ",
            x.shape[0] - row, " rows of x are left");
    if (count) batches.push_back({expert, row, count});
    row += count;
  }
  with_float_type("panels", panels, [&](auto zero) {
    Matmul<decltype(zero)>(context, x, panels, out, nullptr, 1).run(batches);
  });
  for (; row < x.shape[0]; ++row) std::fill_n(out.at(row), out.shape[1], 0.f);
}

}  // namespace ascend_llm
