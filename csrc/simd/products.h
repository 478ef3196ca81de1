// Register tiles for the two matrix products. Lanes run along the outputs, so no sum crosses lanes.
#pragma once

#include "arithmetic.h"
#include "integers.h"
#include "vector.h"

namespace ascend_llm {
namespace {

constexpr int kPanelVectors = kPanelWidth / kLanes;
constexpr int kMaxRows = kSums / kPanelVectors < 6 ? kSums / kPanelVectors : 6;
constexpr int kCacheLine = 64;

template <class T>
constexpr bool kUsesPairDot = kHasPairDot && std::is_same_v<T, BFloat16>;

// Few rows take several panels at once, to have enough independent sums in flight.
constexpr int panels_per_tile(int rows, int sums = kSums) {
  const int fit = sums / (rows * kPanelVectors);
  return fit >= 4 ? 4 : fit >= 2 ? 2 : 1;
}

template <int N>
using Constant = std::integral_constant<int, N>;

template <int Rows = kMaxRows, class Body>
inline void with_constant_rows(int64_t rows, Body body) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return with_constant_rows<Rows - 1>(rows, body);
  }
  body(Constant<Rows>{});
}

// Calls body(Constant<height>, first_row). Heights are even (7 rows are 4 + 3), as flat tiles are slow.
template <int MaxRows = kMaxRows, class Body>
inline void for_row_tiles(int64_t rows, Body body) {
  for (int64_t row = 0, tiles = ceil_div(rows, MaxRows); tiles > 0; --tiles) {
    const int64_t height = ceil_div(rows - row, tiles);
    with_constant_rows<MaxRows>(height, [&](auto constant) { body(constant, row); });
    row += height;
  }
}

template <class T>
void prepare_row(const float* x, int64_t count, int64_t depth, float* prepared) {
  using Activation = std::conditional_t<kUsesPairDot<T>, BFloat16, float>;
  Activation* out = reinterpret_cast<Activation*>(prepared);
  for (int64_t i = 0; i < count; ++i) narrow(x[i], out[i]);
  for (int64_t i = count; i < depth; ++i) out[i] = Activation{};
}

// One vector of weights at depth 2 * pair + Second. `pair` points at that pair's 32 values in a panel.
template <int Second, class T>
inline Vec load_weights(const T* pair, int vector) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    const Bits both = load_as<Bits>(pair + 2 * vector * kLanes);
    return Vec(Second ? both & 0xffff0000u : both << 16);
  } else {
    return load(pair + Second * kPanelWidth + vector * kLanes);
  }
}

// sums[r][v] += scalar(r) * vector(v). Only the smaller side is held in registers.
template <class Sum, int Rows, int Vectors, class Scalar, class Vector>
__attribute__((always_inline)) inline void add_outer_product(Sum (&sums)[Rows][Vectors], Scalar scalar,
                                                             Vector vector) {
  if constexpr (Rows < Vectors) {
    Sum held[Rows];
    UNROLLED for (int r = 0; r < Rows; ++r) held[r] = broadcast(scalar(r));
    UNROLLED for (int v = 0; v < Vectors; ++v) {
      const Sum passing = vector(v);
      UNROLLED for (int r = 0; r < Rows; ++r) accumulate(held[r], passing, sums[r][v]);
    }
  } else {
    Sum held[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) held[v] = vector(v);
    UNROLLED for (int r = 0; r < Rows; ++r) {
      const Sum passing = broadcast(scalar(r));
      UNROLLED for (int v = 0; v < Vectors; ++v) accumulate(passing, held[v], sums[r][v]);
    }
  }
}

inline void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address)); }

// A tile of few rows waits for memory: it fetches a little ahead in each of its panels, and on into the
// upcoming ones. Taller tiles wait for arithmetic, and share the fetching of all the upcoming panels.
constexpr int kMemoryBoundRows = 3;
constexpr int64_t kShortPanelBytes = 4096;  // such as a page of keys, which is fetched a whole tile ahead

// On Zen 3, 128 and 1024 are both 5 to 8% slower than 384. On Ice Lake, 384 is 4 to 7% slower than 1536.
inline int64_t long_panel_lead_bytes() {
#if defined(__x86_64__)
  if (__builtin_cpu_is("intel")) return 1536;
#endif
  return 384;
}

// On Zen 5, 2048 and 16384 are both 3 to 5% slower. On Zen 4, 3072 is about 3% faster.
constexpr int64_t kOneStreamLeadBytes = 6144;
// Several rows fetch that stream only into L2, and leave L1 to the activations. On Zen 4, that takes a
// quarter off the time of 8 rows, and an eighth with AVX2 off that of 6.
constexpr int64_t kSecondLevelLeadBytes = 8192;

// A pair dot takes its activations from memory, which leaves the registers to the sums of a taller tile.
// So a step with drafts still reads each weight once, as it arrives.
template <class T>
constexpr int kOneStreamRows = kUsesPairDot<T> ? 14 : kMaxRows;

template <class T>
bool reads_one_stream(const PanelProduct<T>& product) {
  return product.one_stream && product.rows <= kOneStreamRows<T>;
}

// Two addresses in turn, because on most CPUs one stream does not fill a core's share of the memory bus.
struct SharedPrefetch {
  uintptr_t address, other_address;
  int64_t step;

  void advance() {
    prefetch(address);
    const uintptr_t advanced = address + step;
    address = other_address;
    other_address = advanced;
  }
};

template <int Rows, int Panels, bool IntoSecondLevel = false, class T>
__attribute__((noinline)) void multiply_tile(const PanelProduct<T>& product, int64_t row, int64_t panel,
                                             SharedPrefetch& shared_prefetch) {
  constexpr int kVectors = Panels * kPanelVectors;
  const int64_t x_stride = product.x_stride, steps = product.depth / kDepthStep<T>;
  const float* x = product.x + row * x_stride;
  const T* panels[Panels];
  UNROLLED for (int p = 0; p < Panels; ++p) panels[p] = product.panels[panel + p];
  constexpr int64_t kStepBytes = kDepthStep<T> * kPanelWidth * sizeof(T);
  uintptr_t to_upcoming = reinterpret_cast<uintptr_t>(product.upcoming) -
                          reinterpret_cast<uintptr_t>(product.panels[0]) - steps * kStepBytes;
  int64_t lead_bytes = steps * kStepBytes <= kShortPanelBytes ? steps * kStepBytes : long_panel_lead_bytes();
  if (reads_one_stream(product)) {
    to_upcoming = 0;
    lead_bytes = kOneStreamLeadBytes;
  }
  SharedPrefetch upcoming = shared_prefetch;
  using Sum = std::conditional_t<kIsInt8<T>, Bits, Vec>;
  Sum sums[Rows][kVectors];
  UNROLLED for (int i = 0; i < Rows * kVectors; ++i) sums[i / kVectors][i % kVectors] = Sum{};

  for (int64_t step = 0; step < steps; ++step) {
    const uintptr_t lead =
        step * kStepBytes + lead_bytes + (step + lead_bytes / kStepBytes < steps ? 0 : to_upcoming);
    UNROLLED for (int p = 0; p < Panels; ++p) {
      UNROLLED for (int line = 0; line < kStepBytes; line += kCacheLine) {
        if constexpr (IntoSecondLevel) {
          const uintptr_t ahead = step * kStepBytes + kSecondLevelLeadBytes + line;
          __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(panels[p]) + ahead), 0,
                             2);
        } else if constexpr (Rows <= kMemoryBoundRows) {
          prefetch(reinterpret_cast<uintptr_t>(panels[p]) + lead + line);
        } else {
          upcoming.advance();
        }
      }
    }
    const auto step_in = [&](int vector) {
      return panels[vector / kPanelVectors] + step * kDepthStep<T> * kPanelWidth;
    };
    if constexpr (kIsInt8<T>) {
      const auto pass = [&](auto index) __attribute__((always_inline)) {
        constexpr int kPass = decltype(index)::value;
        add_outer_product(
            sums, [&](int r) { return load_as<uint32_t>(x + r * x_stride + kInt8Passes * step + kPass); },
            [&](int v) { return load_int8_weights<kPass>(step_in(v) + v % kPanelVectors * 4 * kLanes); });
        asm volatile("" ::: "memory");
      };
      pass(Constant<0>{});
      if constexpr (kInt8Passes == 2) pass(Constant<1>{});
    } else if constexpr (kUsesPairDot<T>) {
      Bits weights[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) weights[v] = load_as<Bits>(step_in(v));
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Bits activations = load_as<uint32_t>(x + r * x_stride + step) + Bits{};
        UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] =
            pair_dot(activations, weights[v], sums[r][v]);
      }
    } else {
      add_outer_product(
          sums, [&](int r) { return x[r * x_stride + 2 * step]; },
          [&](int v) { return load_weights<0>(step_in(v), v % kPanelVectors); });
      asm volatile("" ::: "memory");  // reload the weights: keeping them would push sums out of registers
      add_outer_product(
          sums, [&](int r) { return x[r * x_stride + 2 * step + 1]; },
          [&](int v) { return load_weights<1>(step_in(v), v % kPanelVectors); });
    }
  }

  shared_prefetch = upcoming;
  float* out = product.out + row * product.out_stride + panel * kPanelWidth;
  const int64_t out_stride = product.out_stride;
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < kVectors; ++v) store(Vec(sums[r][v]), out + r * out_stride + v * kLanes);
  }
}

template <class T>
void multiply(const PanelProduct<T>& product) {
  const int64_t row_tiles = ceil_div(product.rows, kMaxRows);
  const uintptr_t upcoming = reinterpret_cast<uintptr_t>(product.upcoming);
  const uintptr_t half = product.panel_count * product.depth * kPanelWidth * sizeof(T) / 2;
  SharedPrefetch shared{upcoming, upcoming + half, kCacheLine / (row_tiles ? row_tiles : 1)};
  if (reads_one_stream(product)) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(product.panels[0]) + kOneStreamLeadBytes;
    shared = {ahead, ahead + kCacheLine, 2 * kCacheLine};
    for_row_tiles<kOneStreamRows<T>>(product.rows, [&](auto rows, int64_t row) {
      constexpr int kRows = decltype(rows)::value;
      for (int64_t panel = 0; panel < product.panel_count; ++panel)
        multiply_tile<kRows, 1, (kRows > 2 && !kIsInt8<T>)>(product, row, panel, shared);
    });
    return;
  }
  for_row_tiles(product.rows, [&](auto rows, int64_t row) {
    constexpr int kRows = decltype(rows)::value;
    constexpr int kForProduct = kIsInt8<T> && !kHasQuadDot;  // it passes through a register
    constexpr int kPanels = panels_per_tile(kRows, kSums - kForProduct);
    int64_t panel = 0;
    for (; panel + kPanels <= product.panel_count; panel += kPanels) {
      multiply_tile<kRows, kPanels>(product, row, panel, shared);
    }
    for (; panel < product.panel_count; ++panel) multiply_tile<kRows, 1>(product, row, panel, shared);
  });
}

template <int Rows, int Vectors, class T>
__attribute__((noinline)) void add_weighted_tile(const WeightedSum<T>& sum, int64_t row, int64_t column) {
  const int64_t width = sum.width, weights_stride = sum.weights_stride;
  const float* weights = sum.weights + row * weights_stride;
  float* out = sum.out + row * width + column;
  Vec sums[Rows][Vectors];
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < Vectors; ++v) sums[r][v] = load(out + r * width + v * kLanes);
  }
  for (int64_t i = 0; i < sum.count; ++i) {
    const T* source = sum.values + sum.slots[i] * width + column;
    if (row == 0) {
      const uintptr_t upcoming =
          reinterpret_cast<uintptr_t>(sum.values + sum.upcoming_slots[i] * width + column);
      UNROLLED for (size_t line = 0; line < Vectors * kLanes * sizeof(T); line += kCacheLine)
          prefetch(upcoming + line);
    }
    add_outer_product(
        sums, [&](int r) { return weights[r * weights_stride + i]; },
        [&](int v) { return load(source + v * kLanes); });
  }
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < Vectors; ++v) store(sums[r][v], out + r * width + v * kLanes);
  }
}

template <class T>
void add_weighted(const WeightedSum<T>& sum) {
  for_row_tiles(sum.rows, [&](auto rows, int64_t row) {
    constexpr int kRows = decltype(rows)::value, kVectors = panels_per_tile(kRows) * kPanelVectors;
    int64_t column = 0;
    for (; column + kVectors * kLanes <= sum.width; column += kVectors * kLanes) {
      add_weighted_tile<kRows, kVectors>(sum, row, column);
    }
    for (; column < sum.width; column += kPanelWidth)
      add_weighted_tile<kRows, kPanelVectors>(sum, row, column);
  });
}

template <class T>
constexpr Products<T> kProducts = {prepare_row<T>, multiply<T>, add_weighted<T>};

}  // namespace
}  // namespace ascend_llm
