// The inner loops of gated delta layers. Lanes run along the channels, so no sum crosses lanes.
#pragma once

#include "arithmetic.h"
#include "rows.h"
#include "vector.h"

namespace ascend_llm {
namespace {

constexpr int kStripVectors = kStripWidth / kLanes;

inline void convolve(const float* const* rows, const float* weights, int64_t width, int64_t count,
                     float* out) {
  for_vectors(count, [&](int64_t i, auto lanes) {
    Vec sum = {};
    for (int64_t tap = 0; tap < width; ++tap) {
      sum = fma(load_some(rows[tap] + i, lanes), load_some(weights + tap * count + i, lanes), sum);
    }
    store_some(silu(sum), lanes, out + i);
  });
}

inline void delta_update(const float* state, const DeltaToken& token, const float* value, float beta,
                         float* update) {
  Vec recalled[kStripVectors] = {};
  for (int64_t row = 0; row < token.key_size; ++row) {
    const Vec key = broadcast(token.key[row]);
    UNROLLED for (int v = 0; v < kStripVectors; ++v) {
      recalled[v] = fma(key, load(state + row * kStripWidth + v * kLanes), recalled[v]);
    }
  }
  UNROLLED for (int v = 0; v < kStripVectors; ++v) {
    store((load(value + v * kLanes) - recalled[v] * token.decay) * beta, update + v * kLanes);
  }
}

inline void delta_write(const float* state, const DeltaToken& token, const float* update, const float* query,
                        float* new_state, float* out) {
  const float* keys = token.key;
  const Vec decay = broadcast(token.decay);
  Vec updates[kStripVectors], sums[kStripVectors] = {};
  UNROLLED for (int v = 0; v < kStripVectors; ++v) updates[v] = load(update + v * kLanes);
  for (int64_t row = 0, rows = token.key_size; row < rows; ++row) {
    const Vec key = broadcast(keys[row]), share = broadcast(query[row]);
    UNROLLED for (int v = 0; v < kStripVectors; ++v) {
      const int64_t at = row * kStripWidth + v * kLanes;
      // With the decay inside the fused step, a tiny one leaves no slow subnormal number.
      const Vec written = fma(decay, load(state + at), key * updates[v]);
      store(written, new_state + at);
      sums[v] = fma(share, written, sums[v]);
    }
  }
  UNROLLED for (int v = 0; v < kStripVectors; ++v) store(sums[v], out + v * kLanes);
}

}  // namespace
}  // namespace ascend_llm
