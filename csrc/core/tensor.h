// A borrowed, strided buffer, and the checks that every kernel makes before it touches one.
#pragma once

#include <initializer_list>
#include <optional>
#include <sstream>
#include <stdexcept>
#include <string>

#include "numbers.h"

namespace ascend_llm {

enum class DType { kFloat32, kFloat16, kBFloat16, kInt32, kInt64, kBool, kInt8 };

inline const char* dtype_name(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "int32", "int64", "bool", "int8"};
  return kNames[static_cast<int>(dtype)];
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

constexpr int64_t kAny = -1;  // an axis of any size
using Shape = std::initializer_list<int64_t>;

struct Tensor {
  static constexpr int kMaxAxes = 4;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int axes = 0;
  int64_t shape[kMaxAxes] = {};
  int64_t strides[kMaxAxes] = {};  // in elements

  template <class T = float>
  T* at(int64_t first = 0, int64_t second = 0) const {
    return static_cast<T*>(data) + first * strides[0] + second * strides[1];
  }

  void expect_shape(const char* name, Shape wanted) const {
    bool matches = axes == static_cast<int>(wanted.size());
    for (int i = 0; matches && i < axes; ++i) {
      matches = wanted.begin()[i] == kAny || wanted.begin()[i] == shape[i];
    }
    if (matches) return;
    fail(name, " must have shape ", describe(wanted.begin(), wanted.size()), ", got ", describe(shape, axes));
  }

  // The last axis must be contiguous; the others may have any stride.
  void expect(const char* name, DType wanted_dtype, Shape wanted) const {
    require(dtype == wanted_dtype, name, " must be ", dtype_name(wanted_dtype), ", got ", dtype_name(dtype));
    expect_shape(name, wanted);
    require(contiguous_from(axes - 1), name, " must be contiguous along its last axis");
  }

  void expect_contiguous(const char* name, DType wanted_dtype, Shape wanted) const {
    expect(name, wanted_dtype, wanted);
    require(contiguous_from(0), name, " must be contiguous");
  }

  // For int32 vectors. Entries must lie in [low, end).
  const int32_t* expect_indices(const char* name, int64_t count, int64_t low, int64_t end) const {
    expect(name, DType::kInt32, {count});
    const int32_t* indices = at<int32_t>();
    for (int64_t i = 0; i < shape[0]; ++i) {
      require(indices[i] >= low && indices[i] < end, name, "[", i, "] is ", indices[i], ", outside [", low,
              ", ", end, ")");
    }
    return indices;
  }

 private:
  bool contiguous_from(int first_axis) const {
    for (int i = 0; i < axes; ++i) {
      if (shape[i] == 0) return true;
    }
    int64_t expected = 1;
    for (int i = axes - 1; i >= first_axis; expected *= shape[i--]) {
      if (shape[i] != 1 && strides[i] != expected) return false;
    }
    return true;
  }

  static std::string describe(const int64_t* sizes, size_t count) {
    std::string text = "[";
    for (size_t i = 0; i < count; ++i) {
      text += i ? ", " : "";
      text += sizes[i] == kAny ? "any" : std::to_string(sizes[i]);
    }
    return text + "]";
  }
};

// A tensor that a kernel writes. The bindings refuse read-only buffers for it.
struct Output : Tensor {};

using OptionalTensor = std::optional<Tensor>;

// Calls body with a value of the tensor's element type.
template <class Body>
void with_float_type(const char* name, const Tensor& tensor, Body body) {
  switch (tensor.dtype) {
    case DType::kFloat32:
      return body(float{});
    case DType::kFloat16:
      return body(Half{});
    case DType::kBFloat16:
      return body(BFloat16{});
    default:
      fail(name, " must be float32, float16 or bfloat16, got ", dtype_name(tensor.dtype));
  }
}

}  // namespace ascend_llm
