// Arithmetic along one row. A ragged end is padded and goes through the same vector code as the rest,
// so a value's result does not depend on where in the row it lies.
#pragma once

#include <type_traits>

#include "arithmetic.h"
#include "vector.h"

namespace ascend_llm {
namespace {

inline Vec load_some(const float* from, int64_t count, float padding = 0) {
  if (count == kLanes) return load(from);
  Vec vector = broadcast(padding);
  for (int lane = 0; lane < count; ++lane) vector[lane] = from[lane];
  return vector;
}

inline void store_some(Vec vector, int64_t count, float* to) {
  if (count == kLanes) return store(vector, to);
  for (int lane = 0; lane < count; ++lane) to[lane] = vector[lane];
}

// Calls body(first, lanes) for each vector of a row.
template <class Body>
inline void for_vectors(int64_t count, Body body) {
  int64_t first = 0;
  for (; first + kLanes <= count; first += kLanes) body(first, std::integral_constant<int64_t, kLanes>{});
  if (first < count) body(first, count - first);
}

inline float sum_lanes(Vec vector) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += vector[lane];
  return sum;
}

// Within 2 ulps. NaN stays NaN. Below -80 the result is 0, which keeps slow subnormals out of later sums.
inline Vec exp(Vec x) {
  const Vec low = broadcast(-80.f), high = broadcast(88.f);
  const Vec rounder = broadcast(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
  const Vec clamped = x > high ? high : x;
  const Vec shifted = fma(clamped, broadcast(1.44269504f), rounder);
  const Vec power = shifted - rounder;
  Vec rest = fma(power, broadcast(-0.693359375f), clamped);  // ln 2 in two parts; the first product is exact
  rest = fma(power, broadcast(2.12194440e-4f), rest);
  constexpr float kTaylor[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  Vec series = broadcast(1.f / 5040);
  for (float coefficient : kTaylor) series = fma(series, rest, broadcast(coefficient));
  const Vec result = series * Vec((Bits(shifted) + 127) << 23);
  return x < low ? Vec{} : result;
}

inline Vec silu(Vec x) { return x / (1.f + exp(-x)); }

inline void add_scaled(const float* x, const float* addend, float scale, int64_t count, float* out) {
  for_vectors(count, [&](int64_t i, auto lanes) {
    store_some(fma(load_some(addend + i, lanes), broadcast(scale), load_some(x + i, lanes)), lanes, out + i);
  });
}

inline void rms_norm(const float* x, const float* weight, float epsilon, int64_t count, float* out) {
  Vec squares = {};
  for_vectors(count, [&](int64_t i, auto lanes) {
    const Vec values = load_some(x + i, lanes);
    squares = fma(values, values, squares);
  });
  const float scale = 1 / __builtin_sqrtf(sum_lanes(squares) / count + epsilon);
  for_vectors(count, [&](int64_t i, auto lanes) {
    store_some(load_some(x + i, lanes) * scale * load_some(weight + i, lanes), lanes, out + i);
  });
}

inline void swiglu(const float* gate, const float* up, int64_t count, float* out) {
  for_vectors(count, [&](int64_t i, auto lanes) {
    store_some(silu(load_some(gate + i, lanes)) * load_some(up + i, lanes), lanes, out + i);
  });
}

inline void sigmoid_gate(const float* gate, const float* x, int64_t count, float* out) {
  for_vectors(count, [&](int64_t i, auto lanes) {
    store_some(load_some(x + i, lanes) / (1.f + exp(-load_some(gate + i, lanes))), lanes, out + i);
  });
}

inline float finite_max(const float* x, int64_t count) {
  Vec peaks = broadcast(x[0]);
  Bits not_finite = {};
  for_vectors(count, [&](int64_t i, auto lanes) {
    const Vec values = load_some(x + i, lanes, x[0]);
    peaks = values > peaks ? values : peaks;
    not_finite |= Bits(values - values);  // +0 unless the value is infinite or NaN
  });
  float peak = x[0];
  for (int lane = 0; lane < kLanes; ++lane) {
    if (not_finite[lane]) return __builtin_nanf("");
    peak = peaks[lane] > peak ? peaks[lane] : peak;
  }
  return peak;
}

inline float exp_and_sum(const float* x, float peak, float scale, int64_t count, float* out) {
  Vec sums = {};
  for_vectors(count, [&](int64_t i, auto lanes) {
    const Vec values = exp((load_some(x + i, lanes, -__builtin_inff()) - peak) * scale);
    store_some(values, lanes, out + i);
    sums += values;
  });
  return sum_lanes(sums);
}

inline Mass mass_from(const float* x, int64_t count, float least) {
  Vec sums = {}, other_sums = {};  // two chains, which take turns
  Bits hits = {};
  for_vectors(count, [&](int64_t i, auto lanes) {
    const Vec values = load_some(x + i, lanes);
    const Bits kept = Bits(values >= least);
    const Vec added = sums + Vec(Bits(values) & kept);
    sums = other_sums;
    other_sums = added;
    hits -= kept;
  });
  uint32_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += hits[lane];
  return {sum_lanes(sums + other_sums), static_cast<double>(total)};
}

inline int64_t collect(const float* x, int64_t count, float low, float high, float* out) {
  constexpr int64_t kRun = 32;
  const auto within = [=](float value) { return (value >= low) & (value < high); };
  int64_t kept = 0, first = 0;
  const auto keep_until = [&](int64_t end) {
    for (int64_t i = first; i < end; ++i) {
      out[kept] = x[i];
      kept += within(x[i]);
    }
  };
  for (; first + kRun < count; first += kRun) {
    int hits = 0;  // a test without an early exit vectorises
#pragma GCC unroll 1
    for (int64_t i = first; i < first + kRun; ++i) hits += within(x[i]);
    if (hits) keep_until(first + kRun);
  }
  keep_until(count);
  return kept;
}

}  // namespace
}  // namespace ascend_llm
