#include <cmath>
#include <numeric>

#include "kernels.h"

namespace ascend_llm {

void add_bias(Context& context, Tensor bias, Output x) {
  x.expect("x", DType::kFloat32, {kAny, kAny, kAny});
  const int64_t heads = x.shape[1], size = x.shape[2];
  bias.expect("bias", DType::kFloat32, {size});
  context.for_rows(x.shape[0], heads * size, [&](int64_t token) {
    for (int64_t head = 0; head < heads; ++head) {
      context.math.add_scaled(x.at(token, head), bias.at(), 1, size, x.at(token, head));
    }
  });
}

void rms_norm(Context& context, Tensor x, Tensor weight, float epsilon, Output out) {
  x.expect("x", DType::kFloat32, {kAny, kAny, kAny});
  const int64_t tokens = x.shape[0], heads = x.shape[1], size = x.shape[2];
  weight.expect("weight", DType::kFloat32, {size});
  out.expect("out", DType::kFloat32, {tokens, heads, size});
  context.for_rows(tokens, heads * size, [&](int64_t token) {
    for (int64_t head = 0; head < heads; ++head) {
      context.math.rms_norm(x.at(token, head), weight.at(), epsilon, size, out.at(token, head));
    }
  });
}

void add_rms_norm(Context& context, Tensor residual, Tensor branch, float scale, Tensor weight, float epsilon,
                  Output normed, Output sum) {
  residual.expect("residual", DType::kFloat32, {kAny, kAny});
  const int64_t tokens = residual.shape[0], size = residual.shape[1];
  branch.expect("branch", DType::kFloat32, {tokens, size});
  weight.expect("weight", DType::kFloat32, {size});
  normed.expect("normed", DType::kFloat32, {tokens, size});
  sum.expect("sum", DType::kFloat32, {tokens, size});
  context.for_rows(tokens, size, [&](int64_t token) {
    context.math.add_scaled(residual.at(token), branch.at(token), scale, size, sum.at(token));
    context.math.rms_norm(sum.at(token), weight.at(), epsilon, size, normed.at(token));
  });
}

void rope(Context& context, Tensor x, Tensor cos, Tensor sin, OptionalTensor scale, Output out) {
  x.expect("x", DType::kFloat32, {kAny, kAny, kAny});
  const int64_t tokens = x.shape[0], heads = x.shape[1], size = x.shape[2];
  require(size % 2 == 0, "the head size must be even, got ", size);
  cos.expect("cos", DType::kFloat32, {tokens, kAny});
  const int64_t half = cos.shape[1];
  require(2 * half <= size, "cos has ", half, " angles, too many for heads of size ", size);
  sin.expect("sin", DType::kFloat32, {tokens, half});
  if (scale) scale->expect("scale", DType::kFloat32, {tokens});
  out.expect("out", DType::kFloat32, {tokens, heads, size});
  context.for_rows(tokens, heads * size, [&](int64_t token) {
    const float *cosines = cos.at(token), *sines = sin.at(token);
    const float factor = scale ? *scale->at(token) : 1;
    for (int64_t head = 0; head < heads; ++head) {
      const float* from = x.at(token, head);
      float* to = out.at(token, head);
      for (int64_t j = 0; j < half; ++j) {
        const float first = from[j], second = from[j + half];
        to[j] = (first * cosines[j] - second * sines[j]) * factor;
        to[j + half] = (second * cosines[j] + first * sines[j]) * factor;
      }
      for (int64_t j = 2 * half; j < size; ++j) to[j] = from[j] * factor;
    }
  });
}

void deinterleave(Context& context, Tensor x, int64_t turned, Output out) {
  x.expect("x", DType::kFloat32, {kAny, kAny, kAny});
  const int64_t heads = x.shape[1], size = x.shape[2];
  require(turned >= 0 && turned <= size && turned % 2 == 0, "cannot pair ", turned, " of ", size, " numbers");
  out.expect("out", DType::kFloat32, {x.shape[0], heads, size});
  context.for_rows(x.shape[0], heads * size, [&](int64_t token) {
    for (int64_t head = 0; head < heads; ++head) {
      const float* from = x.at(token, head);
      float* to = out.at(token, head);
      for (int64_t j = 0; j < size; ++j) to[j < turned ? j / 2 + j % 2 * (turned / 2) : j] = from[j];
    }
  });
}

void subtract_mean(Context& context, Tensor x, Output out) {
  x.expect("x", DType::kFloat32, {kAny, kAny});
  const int64_t size = x.shape[1];
  out.expect("out", DType::kFloat32, {x.shape[0], size});
  context.for_rows(x.shape[0], size, [&](int64_t row) {
    const float mean = std::accumulate(x.at(row), x.at(row) + size, 0.0) / size;
    for (int64_t i = 0; i < size; ++i) out.at(row)[i] = x.at(row)[i] - mean;
  });
}

void swap_axes(Context& context, Tensor x, Output out) {
  x.expect("x", DType::kFloat32, {kAny, kAny, kAny});
  out.expect("out", DType::kFloat32, {x.shape[1], x.shape[0], x.shape[2]});
  context.for_rows(x.shape[0], x.shape[1] * x.shape[2], [&](int64_t a) {
    for (int64_t b = 0; b < x.shape[1]; ++b) std::copy_n(x.at(a, b), x.shape[2], out.at(b, a));
  });
}

void swiglu(Context& context, Tensor gate_up, Output out) {
  out.expect("out", DType::kFloat32, {kAny, kAny});
  const int64_t rows = out.shape[0], width = out.shape[1];
  gate_up.expect("gate_up", DType::kFloat32, {rows, 2 * width});
  context.for_rows(rows, 2 * width, [&](int64_t row) {
    context.math.swiglu(gate_up.at(row), gate_up.at(row) + width, width, out.at(row));
  });
}

void apply_gate(Context& context, Tensor x, Tensor gate, bool silu, Output out) {
  x.expect("x", DType::kFloat32, {kAny, kAny, kAny});
  const int64_t tokens = x.shape[0], heads = x.shape[1], size = x.shape[2];
  gate.expect("gate", DType::kFloat32, {tokens, heads, size});
  out.expect("out", DType::kFloat32, {tokens, heads, size});
  const auto multiply = silu ? context.math.swiglu : context.math.sigmoid_gate;
  context.for_rows(tokens, 2 * heads * size, [&](int64_t token) {
    for (int64_t head = 0; head < heads; ++head) {
      multiply(gate.at(token, head), x.at(token, head), size, out.at(token, head));
    }
  });
}

void add_gated(Context& context, Tensor x, Tensor addend, OptionalTensor gate, Output out) {
  x.expect("x", DType::kFloat32, {kAny, kAny});
  const int64_t tokens = x.shape[0], size = x.shape[1];
  addend.expect("addend", DType::kFloat32, {tokens, size});
  if (gate) gate->expect("gate", DType::kFloat32, {tokens, 1});
  out.expect("out", DType::kFloat32, {tokens, size});
  context.for_rows(tokens, size, [&](int64_t token) {
    const float share = gate ? 1 / (1 + std::exp(-*gate->at(token))) : 1;
    context.math.add_scaled(x.at(token), addend.at(token), share, size, out.at(token));
  });
}

void take_rows(Context& context, Tensor x, Tensor rows, Output out) {
  x.expect("x", DType::kFloat32, {kAny, kAny});
  out.expect("out", DType::kFloat32, {kAny, x.shape[1]});
  const int32_t* indices = rows.expect_indices("rows", out.shape[0], 0, x.shape[0]);
  context.for_rows(out.shape[0], x.shape[1],
                   [&](int64_t row) { std::copy_n(x.at(indices[row]), x.shape[1], out.at(row)); });
}

}  // namespace ascend_llm
