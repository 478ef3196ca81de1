#include "batches.h"
#include "kernels.h"

namespace ascend_llm {
namespace {

constexpr int64_t kExactTerms = 3;  // of 7 bits and a sign each, which is about float32's precision

// The entries of `form`, as kernels.h lists them.
struct Form {
  int32_t depth, groups, scale_type, has_zeros, rounding;
};
enum Rounding { kNone, kByBlock, kByRow };

Form read_form(const Tensor& form) {
  const Form read = *reinterpret_cast<const Form*>(form.expect_indices("form", 5, 0, 1 << 24));
  require(read.groups > 0 && read.depth > 0 && read.depth % (read.groups * kInt4Step) == 0, "a depth of ",
          read.depth, " is not ", read.groups, " groups, each a multiple of ", kInt4Step);
  require(read.scale_type <= 2 && read.rounding <= kByRow, "form has an unknown scale type or rounding");
  return read;
}

int64_t scale_bytes(ScaleType type) { return type == ScaleType::kFloat32 ? 4 : 2; }

Int4Layout layout_of(const Form& form) {
  const ScaleType type = static_cast<ScaleType>(form.scale_type);
  const int64_t entries = form.groups * kPanelWidth, after_scales = entries * scale_bytes(type);
  const int64_t values_at = round_up(after_scales + (form.has_zeros ? entries : 0), 64);
  return {form.depth, form.groups,
          type,       form.has_zeros ? after_scales : 0,
          values_at,  values_at + form.depth * kPanelWidth / 2};
}

int64_t block_for(const Int4Layout& layout, int64_t longest) {
  while (layout.depth / layout.groups % longest) longest -= kInt4Step;
  return longest;
}

// order: [matrices, depth] or [depth], or none.
void multiply(Context& context, const Tensor& x, const Tensor& panels, const Form& form,
              const OptionalTensor& order, const std::vector<Batch>& batches, const float* bias,
              float divisor, const Output& out) {
  const Int4Products& math = context.math.int4;
  const Int4Layout layout = layout_of(form);
  const int64_t depth = layout.depth, block = block_for(layout, math.longest_block);
  const int64_t terms = form.rounding == kNone ? kExactTerms : 1,
                panel_count = ceil_div(out.shape[1], kPanelWidth);
  require(order || x.shape[1] == depth, "x has ", x.shape[1], " columns for a depth of ", depth,
          ", and no order");
  for (const Batch& batch : batches) {
    const int32_t* inputs = order ? order->at<int32_t>() + batch.matrix * depth : nullptr;
    const auto is_input = [&](int32_t input) { return input >= 0 && input < x.shape[1]; };
    require(!order || std::all_of(inputs, inputs + depth, is_input), "order names a column that x lacks");
  }

  // An odd number of cache lines keeps the rows of a tile in different cache sets.
  const int64_t stride = (ceil_div(depth + depth / block * sizeof(BlockScale), 64) | 1) * 64,
                rows = end_of(batches);
  const int64_t copy_bytes = order || terms > 1 ? depth * sizeof(float) : 0;
  int8_t* prepared = context.scratch.reserve<int8_t>(rows, terms * stride + copy_bytes);
  context.for_rows(rows, depth, [&](int64_t row) {
    const float* values = x.at(row);
    float* copy = reinterpret_cast<float*>(prepared + rows * terms * stride + row * copy_bytes);
    if (order) {
      const int32_t* inputs = order->at<int32_t>() + matrix_of_row(batches, row) * depth;
      for (int64_t d = 0; d < depth; ++d) copy[d] = values[inputs[d]];
      values = copy;
    }
    const float peak = form.rounding == kByRow ? math.finite_magnitude(values, depth) : 0;
    for (int64_t term = 0; term < terms; ++term, values = copy) {
      math.quantize_blocks(values, depth, block, form.rounding == kByRow ? &peak : nullptr,
                           prepared + (row * terms + term) * stride, term + 1 < terms ? copy : nullptr);
    }
  });

  const auto panels_of = [&](const Unit& unit) {
    return panels.at<int8_t>() +
           (unit.batch.matrix * panel_count + unit.group * kPanelsPerGroup) * layout.panel_bytes;
  };
  for_units(context, batches, out.shape[1], [&](const Unit& unit, const Unit& next) {
    fill_unit(unit, out, [&](int64_t row, int64_t count, float* to, int64_t to_stride) {
      math.multiply({layout, block, prepared + row * terms * stride, stride, terms, count, panels_of(unit),
                     ceil_div(width_of(unit, out), kPanelWidth), to, to_stride, panels_of(next),
                     context.one_stream});
    });
    add_bias_and_divide(unit, bias, divisor, out);
  });
}

}  // namespace

void pack_int4(Context& context, Tensor values, Tensor scales, OptionalTensor zeros, Tensor form,
               int64_t first_output, Output panels) {
  const Int4Layout layout = layout_of(read_form(form));
  constexpr DType kScaleTypes[] = {DType::kFloat32, DType::kFloat16, DType::kBFloat16};
  values.expect("values", DType::kInt8, {kAny, layout.depth});
  const int64_t outputs = values.shape[0], size = scale_bytes(layout.scale_type);
  scales.expect_contiguous("scales", kScaleTypes[static_cast<int>(layout.scale_type)],
                           {outputs, layout.groups});
  require(bool(zeros) == bool(layout.zeros_at), "zeros must be given if the form has them, and only then");
  if (zeros) zeros->expect("zeros", DType::kInt8, {outputs, layout.groups});
  panels.expect_contiguous("panels", DType::kInt8, {kAny, layout.panel_bytes});
  require(first_output >= 0 && first_output <= panels.shape[0] * kPanelWidth - outputs, outputs,
          " outputs from ", first_output, " on do not fit ", panels.shape[0], " panels");
  const int64_t first_panel = first_output / kPanelWidth, end_output = first_output + outputs;
  context.for_rows(ceil_div(end_output, kPanelWidth) - first_panel, layout.depth * kPanelWidth,
                   [&](int64_t index) {
                     const int64_t base = (first_panel + index) * kPanelWidth;
                     int8_t* panel = panels.at<int8_t>(first_panel + index);
                     for (int64_t output = std::max(base, first_output);
                          output < std::min(base + kPanelWidth, end_output); ++output) {
                       const int64_t row = output - first_output, lane = output - base;
                       for (int64_t group = 0; group < layout.groups; ++group) {
                         const int64_t entry = group * kPanelWidth + lane;
                         std::memcpy(panel + entry * size,
                                     scales.at<int8_t>() + (row * layout.groups + group) * size, size);
                         if (zeros) panel[layout.zeros_at + entry] = zeros->at<int8_t>(row)[group] & 15;
                       }
                       for (int64_t d = 0; d < layout.depth; d += kInt4Step) {
                         uint32_t halves[2];
                         std::memcpy(halves, values.at<int8_t>(row) + d, kInt4Step);
                         const uint32_t both = (halves[0] & 0x0f0f0f0fu) | (halves[1] & 0x0f0f0f0fu) << 4;
                         std::memcpy(panel + layout.values_at + d * kPanelWidth / 2 + 4 * lane, &both, 4);
                       }
                     }
                   });
}

void int4_linear(Context& context, Tensor x, Tensor panels, OptionalTensor order, Tensor form,
                 OptionalTensor bias, float divisor, Output out) {
  expect_rows(x, out);
  const Form read = read_form(form);
  panels.expect_contiguous("panels", DType::kInt8,
                           {ceil_div(out.shape[1], kPanelWidth), layout_of(read).panel_bytes});
  if (order) order->expect("order", DType::kInt32, {read.depth});
  if (bias) bias->expect("bias", DType::kFloat32, {out.shape[1]});
  multiply(context, x, panels, read, order, {{0, 0, x.shape[0]}}, bias ? bias->at() : nullptr, divisor, out);
}

void int4_grouped_matmul(Context& context, Tensor x, Tensor panels, OptionalTensor order, Tensor form,
                         Tensor counts, Output out) {
  expect_rows(x, out);
  const Form read = read_form(form);
  panels.expect_contiguous("panels", DType::kInt8,
                           {kAny, ceil_div(out.shape[1], kPanelWidth), layout_of(read).panel_bytes});
  if (order) order->expect_contiguous("order", DType::kInt32, {panels.shape[0], read.depth});
  const std::vector<Batch> batches = batches_of(counts, panels.shape[0], x.shape[0]);
  multiply(context, x, panels, read, order, batches, nullptr, 1, out);
  zero_rows_after(batches, out);
}

}  // namespace ascend_llm
