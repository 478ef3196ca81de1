// The Python module. It works on buffers and does not link torch, so one build serves any torch.
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <unistd.h>

#include <functional>
#include <utility>

#include "kernels/kernels.h"
#include "simd/dispatch.h"

namespace py = pybind11;

namespace ascend_llm {
namespace {

DType dtype_of(const py::buffer_info& buffer) {
  const std::string& format = buffer.format;
  if (format == "f") return DType::kFloat32;
  if (format == "e") return DType::kFloat16;
  if (format == "h") return DType::kBFloat16;  // buffers have no bfloat16, so it travels as int16
  if (format == "i") return DType::kInt32;
  if ((format == "l" || format == "q") && buffer.itemsize == 8) return DType::kInt64;
  if (format == "b") return DType::kInt8;
  if (format == "?") return DType::kBool;
  fail("buffers of format '", format, "' are not supported");
}

// Each axis must step over all that the finer axes span, as in any slice or transpose of a dense array.
bool overlaps_itself(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.axes; ++axis) {
    const int64_t step = std::abs(tensor.strides[axis]);
    int64_t span = 0;
    for (int other = 0; other < tensor.axes; ++other) {
      const int64_t other_step = std::abs(tensor.strides[other]);
      if (other != axis && other_step <= step) span += other_step * (tensor.shape[other] - 1);
    }
    if (tensor.shape[axis] > 1 && step <= span) return true;
  }
  return false;
}

// The caller's reference keeps the memory alive for the length of the call.
void view_buffer(py::handle source, bool writable, Tensor& tensor) {
  const py::buffer_info buffer = py::reinterpret_borrow<py::buffer>(source).request();
  require(!writable || !buffer.readonly, "an output buffer is read-only");
  require(buffer.ndim <= Tensor::kMaxAxes, "a buffer has ", buffer.ndim, " axes; the limit is 4");
  tensor.data = buffer.ptr;
  tensor.dtype = dtype_of(buffer);
  tensor.axes = buffer.ndim;
  require(reinterpret_cast<uintptr_t>(buffer.ptr) % buffer.itemsize == 0, "a buffer is misaligned");
  for (int axis = 0; axis < tensor.axes; ++axis) {
    require(buffer.strides[axis] % buffer.itemsize == 0, "a buffer's stride is no multiple of its item size");
    require(buffer.shape[axis] <= INT32_MAX, "a buffer has an axis longer than an int32 can index");
    tensor.shape[axis] = buffer.shape[axis];
    tensor.strides[axis] = buffer.strides[axis] / buffer.itemsize;
  }
  require(!writable || buffer.size == 0 || !overlaps_itself(tensor), "an output buffer overlaps itself");
}

}  // namespace
}  // namespace ascend_llm

namespace pybind11::detail {

template <class View>
struct type_caster<View, std::enable_if_t<std::is_base_of_v<ascend_llm::Tensor, View>>> {
  PYBIND11_TYPE_CASTER(View, const_name("Buffer"));

  bool load(handle source, bool) {
    if (!PyObject_CheckBuffer(source.ptr())) return false;
    ascend_llm::view_buffer(source, std::is_same_v<View, ascend_llm::Output>, value);
    return true;
  }
};

}  // namespace pybind11::detail

namespace ascend_llm {
namespace {

// Kernel calls with their addresses. As with a device graph, its owner keeps those buffers alive.
struct Recording {
  std::vector<std::function<void(Context&)>> calls;
};

const Arithmetic& find_arithmetic(const std::string& name) {
  std::string names;
  for (const Arithmetic* table : usable_arithmetic()) {
    if (name == table->name) return *table;
    names += std::string(names.empty() ? "" : ", ") + table->name;
  }
  fail("the instruction set '", name, "' is not available here; choose one of ", names);
}

// Once Python is exiting, it ends a daemon thread that asks for the GIL by unwinding its stack, which aborts
// the process in py::gil_scoped_release's destructor. Such a thread sleeps instead, as from Python 3.14 on.
class GilRelease {
 public:
  ~GilRelease() {
    try {
      PyEval_RestoreThread(state_);
    } catch (...) {
      while (true) pause();
    }
  }

 private:
  PyThreadState* const state_ = PyEval_SaveThread();
};

int forks = 0;  // between the process that loaded this module and the present one

class Kernels {
 public:
  Kernels(const std::string& instruction_set, int threads, bool one_stream)
      : math_(find_arithmetic(instruction_set)), threads_(threads), one_stream_(one_stream) {
    require(threads >= 1, "threads must be at least 1, got ", threads);
    own_runner();
  }

  ~Kernels() { abandon_inherited_runner(); }

  template <class Call>
  void run(const Call& call) {
    run_unrecorded(call);
    if (recording_) recording_->calls.emplace_back(call);
  }

  void start_recording() { recording_.emplace(); }

  Recording stop_recording() {
    require(recording_.has_value(), "nothing is being recorded");
    return *std::exchange(recording_, std::nullopt);
  }

  void replay(const Recording& recording) {
    require(!recording_, "a replay cannot be recorded");
    run_unrecorded([&](Context& context) {
      for (const auto& call : recording.calls) call(context);
    });
  }

 private:
  struct Runner {
    Runner(const Arithmetic& math, int threads, bool one_stream) : context(math, threads, one_stream) {}

    Context context;
    std::mutex mutex;
    const int forks_at_birth = forks;
  };

  template <class Call>
  void run_unrecorded(const Call& call) {
    Runner& runner = own_runner();
    GilRelease release;
    std::lock_guard<std::mutex> lock(runner.mutex);
    call(runner.context);
  }

  Runner& own_runner() {
    abandon_inherited_runner();
    if (!runner_) runner_ = std::make_unique<Runner>(math_, threads_, one_stream_);
    return *runner_;
  }

  // A forked child lacks the parent's threads, so it can neither join them nor take a lock that one held.
  void abandon_inherited_runner() {
    if (runner_ && runner_->forks_at_birth != forks) static_cast<void>(runner_.release());
  }

  // The GIL guards these members.
  const Arithmetic& math_;
  const int threads_;
  const bool one_stream_;
  std::unique_ptr<Runner> runner_;
  std::optional<Recording> recording_;
};

template <class... Arguments>
auto method(void (*kernel)(Context&, Arguments...)) {
  return [kernel](Kernels& kernels, Arguments... arguments) {
    kernels.run([=](Context& context) { kernel(context, arguments...); });
  };
}

}  // namespace
}  // namespace ascend_llm

PYBIND11_MODULE(_C, module) {
  using namespace ascend_llm;

  pthread_atfork(nullptr, nullptr, [] { ++forks; });
  module.attr("PANEL_WIDTH") = kPanelWidth;
  module.attr("STRIP_WIDTH") = kStripWidth;
  module.def("prefers_one_stream", prefers_one_stream);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Arithmetic* table : usable_arithmetic()) names.emplace_back(table->name);
    return names;
  });

  py::class_<Recording>(module, "Recording");
  py::class_<Kernels>(module, "Kernels")
      .def(py::init<const std::string&, int, bool>(), py::arg("instruction_set"), py::arg("threads"),
           py::arg("one_stream") = prefers_one_stream())
      .def("start_recording", &Kernels::start_recording)
      .def("stop_recording", &Kernels::stop_recording)
      .def("replay", &Kernels::replay)
      .def("pack_weight", method(pack_weight))
      .def("stack_expert", method(stack_expert))
      .def("embed", method(embed))
      .def("linear", method(linear))
      .def("grouped_matmul", method(grouped_matmul))
      .def("int8_linear", method(int8_linear))
      .def("int8_grouped_matmul", method(int8_grouped_matmul))
      .def("pack_int4", method(pack_int4))
      .def("int4_linear", method(int4_linear))
      .def("int4_grouped_matmul", method(int4_grouped_matmul))
      .def("add_bias", method(add_bias))
      .def("rms_norm", method(rms_norm))
      .def("add_rms_norm", method(add_rms_norm))
      .def("rope", method(rope))
      .def("swiglu", method(swiglu))
      .def("apply_gate", method(apply_gate))
      .def("add_gated", method(add_gated))
      .def("take_rows", method(take_rows))
      .def("gating", method(gating))
      .def("forward_permutation", method(forward_permutation))
      .def("narrow_routing", method(narrow_routing))
      .def("expand_rows", method(expand_rows))
      .def("finalize", method(finalize))
      .def("write_kv", method(write_kv))
      .def("move_kv", method(move_kv))
      .def("attention", method(attention))
      .def("pack_mask", method(pack_mask))
      .def("deinterleave", method(deinterleave))
      .def("subtract_mean", method(subtract_mean))
      .def("swap_axes", method(swap_axes))
      .def("sigmoid_gating", method(sigmoid_gating))
      .def("write_rows", method(write_rows))
      .def("select_keys", method(select_keys))
      .def("latent_attention", method(latent_attention))
      .def("convolve", method(convolve))
      .def("delta_gates", method(delta_gates))
      .def("delta_rule", method(delta_rule))
      .def("commit_drafts", method(commit_drafts))
      .def("sample", method(sample))
      .def("score", method(score));
}
