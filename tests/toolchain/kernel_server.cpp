// Runs kernels for remote.py, over stdin and stdout, on an architecture for which there is no Python at hand.
// Numbers travel as 8 bytes, and texts and buffers as a length and their bytes.
#include <iostream>
#include <list>
#include <map>
#include <tuple>

#include "kernels/kernels.h"
#include "simd/dispatch.h"

namespace {

using namespace ascend_llm;

template <class T = int64_t>
T read_number() {
  T number;
  if (!std::cin.read(reinterpret_cast<char*>(&number), sizeof number)) std::exit(0);
  return number;
}

std::string read_bytes() {
  std::string bytes(read_number(), 0);
  std::cin.read(bytes.data(), bytes.size());
  return bytes;
}

void write_bytes(const std::string& bytes) {
  const int64_t size = bytes.size();
  std::cout.write(reinterpret_cast<const char*>(&size), sizeof size) << bytes << std::flush;
}

using Buffers = std::list<std::string>;

template <class T>
T read_argument(Buffers& buffers) {
  if constexpr (std::is_same_v<T, float>) {
    return read_number<double>();
  } else if constexpr (std::is_integral_v<T>) {
    return read_number();
  } else {
    Output tensor;
    tensor.axes = read_number();
    if (tensor.axes < 0) return T{};  // None
    tensor.dtype = static_cast<DType>(read_number());
    for (int axis = 0; axis < tensor.axes; ++axis) tensor.shape[axis] = read_number();
    for (int axis = 0; axis < tensor.axes; ++axis) tensor.strides[axis] = read_number();
    const int64_t offset = read_number();
    tensor.data = buffers.emplace_back(read_bytes()).data() + offset;
    return tensor;
  }
}

template <class... Arguments>
void call(void (*kernel)(Context&, Arguments...), Context& context) {
  Buffers buffers;
  // Braces evaluate from left to right.
  std::apply(kernel, std::tuple<Context&, Arguments...>{context, read_argument<Arguments>(buffers)...});
  for (const std::string& buffer : buffers) write_bytes(buffer);
}

// clang-format off
#define KERNEL(name) {#name, [](Context& context) { call(name, context); }}
const std::map<std::string, void (*)(Context&)> kKernels = {
    KERNEL(pack_weight), KERNEL(stack_expert), KERNEL(embed), KERNEL(linear), KERNEL(grouped_matmul),
    KERNEL(rms_norm), KERNEL(add_rms_norm), KERNEL(rope), KERNEL(swiglu), KERNEL(take_rows), KERNEL(gating),
    KERNEL(forward_permutation), KERNEL(expand_rows), KERNEL(finalize), KERNEL(write_kv), KERNEL(move_kv),
    KERNEL(attention), KERNEL(pack_mask), KERNEL(sample), KERNEL(score), KERNEL(narrow_routing),
    KERNEL(int8_linear), KERNEL(int8_grouped_matmul), KERNEL(add_bias),
    KERNEL(pack_int4), KERNEL(int4_linear), KERNEL(int4_grouped_matmul),
    KERNEL(apply_gate), KERNEL(add_gated), KERNEL(convolve), KERNEL(delta_gates), KERNEL(delta_rule),
    KERNEL(commit_drafts), KERNEL(deinterleave), KERNEL(subtract_mean), KERNEL(swap_axes),
    KERNEL(sigmoid_gating), KERNEL(write_rows), KERNEL(select_keys), KERNEL(latent_attention),
};
// clang-format on

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  std::map<std::string, const Arithmetic*> tables;
  std::string names;
  for (const Arithmetic* table : usable_arithmetic()) {
    tables[table->name] = table;
    names += std::string(table->name) + " ";
  }
  write_bytes(names);

  std::map<std::tuple<std::string, int, bool>, Context> contexts;
  while (true) {
    const std::string set = read_bytes();
    const int threads = read_number();
    const bool one_stream = read_number();
    Context& context =
        contexts.try_emplace({set, threads, one_stream}, *tables.at(set), threads, one_stream).first->second;
    kKernels.at(read_bytes())(context);
  }
}
