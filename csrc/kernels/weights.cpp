#include "kernels.h"

namespace ascend_llm {

void pack_weight(Context& context, Tensor weight, int64_t first_output, Output panels) {
  weight.expect_shape("weight", {kAny, kAny});
  const int64_t outputs = weight.shape[0], depth = weight.shape[1], step = weight.strides[1];
  const auto pack = [&](auto zero) {
    using T = decltype(zero);
    panels.expect_contiguous("panels", weight.dtype, {kAny, round_up(depth, kDepthStep<T>), kPanelWidth});
    require(first_output >= 0 && first_output <= panels.shape[0] * kPanelWidth - outputs, outputs,
            " outputs from ", first_output, " on do not fit ", panels.shape[0], " panels");
    const int64_t first_panel = first_output / kPanelWidth, end_output = first_output + outputs;
    const int64_t panel_count = ceil_div(end_output, kPanelWidth) - first_panel;
    context.for_rows(panel_count, depth * kPanelWidth, [&](int64_t index) {
      const int64_t base = (first_panel + index) * kPanelWidth,
                    end = std::min(base + kPanelWidth, end_output);
      T* panel = panels.at<T>(first_panel + index);
      for (int64_t output = std::max(base, first_output); output < end; ++output) {
        const T* row = weight.at<T>(output - first_output);
        int64_t d = 0;
        for (; step == 1 && d + kInterleaved<T> <= depth; d += kInterleaved<T>) {
          std::memcpy(panel + d * kPanelWidth + (output - base) * kInterleaved<T>, row + d,
                      kInterleaved<T> * sizeof(T));
        }
        for (; d < depth; ++d) panel[panel_offset<T>(output - base, d)] = row[d * step];
      }
    });
  };
  if (weight.dtype == DType::kInt8) return pack(int8_t{});
  with_float_type("weight", weight, pack);
}

void stack_expert(Context& context, Tensor weight, int64_t expert, int64_t first_column, Output stack) {
  weight.expect("weight", stack.dtype, {kAny, kAny});
  const int64_t outputs = weight.shape[0], inputs = weight.shape[1];
  stack.expect_contiguous("stack", weight.dtype, {kAny, inputs, kAny});
  require(expert >= 0 && expert < stack.shape[0], "expert ", expert, " is outside a stack of ",
          stack.shape[0]);
  require(first_column >= 0 && first_column <= stack.shape[2] - outputs, outputs, " columns from ",
          first_column, " on do not fit a stack of width ", stack.shape[2]);
  with_float_type("weight", weight, [&](auto zero) {
    using T = decltype(zero);
    // Rows a power of two apart share a cache set, so squares pass through a small buffer.
    constexpr int64_t kSide = 32;
    context.for_rows(ceil_div(inputs, kSide), outputs * kSide, [&](int64_t band) {
      const int64_t input = band * kSide, height = std::min(kSide, inputs - input);
      T square[kSide][kSide];
      for (int64_t output = 0; output < outputs; output += kSide) {
        const int64_t width = std::min(kSide, outputs - output);
        for (int64_t o = 0; o < width; ++o) {
          const T* row = weight.at<T>(output + o) + input;
          for (int64_t i = 0; i < height; ++i) square[i][o] = row[i];
        }
        for (int64_t i = 0; i < height; ++i) {
          std::copy_n(square[i], width, stack.at<T>(expert, input + i) + first_column + output);
        }
      }
    });
  });
}

void embed(Context& context, Tensor panels, int64_t vocab_size, Tensor token_ids, float scale, Output out) {
  out.expect("out", DType::kFloat32, {kAny, kAny});
  const int64_t tokens = out.shape[0], depth = out.shape[1];
  panels.expect_contiguous("panels", panels.dtype, {kAny, round_up(depth, 2), kPanelWidth});
  require(vocab_size <= panels.shape[0] * kPanelWidth, "vocab_size ", vocab_size, " exceeds the panels");
  const int32_t* ids = token_ids.expect_indices("token_ids", tokens, 0, vocab_size);
  with_float_type("panels", panels, [&](auto zero) {
    using T = decltype(zero);
    context.for_rows(tokens, depth, [&](int64_t token) {
      const T* panel = panels.at<T>(ids[token] / kPanelWidth);
      for (int64_t d = 0; d < depth; ++d) {
        out.at(token)[d] = widen(panel[panel_offset<T>(ids[token] % kPanelWidth, d)]) * scale;
      }
    });
  });
}

}  // namespace ascend_llm
