// int8 products. Their sums are exact, so every instruction set gives the same ones. A lane holds four
// weights of one output. Lanes are unsigned here so that they may wrap on the way to a sum that fits.
#pragma once

#include "rows.h"

namespace ascend_llm {
namespace {

typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));
typedef int16_t Shorts __attribute__((vector_size(kLanes * 4)));
typedef uint16_t UnsignedShorts __attribute__((vector_size(kLanes * 4)));

#if defined(SIMD_avx512_vnni) || defined(SIMD_avx512_bf16)
// The instruction wants one side unsigned, so the weights are raised by 128.
constexpr bool kHasQuadDot = true;
constexpr uint32_t kWeightRise = 128;
inline Bits multiply_add(Bits activations, Bits weights, Bits sum) {
  return Bits(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(activations)));
}
#elif defined(SIMD_neon_dot)
constexpr bool kHasQuadDot = true;
constexpr uint32_t kWeightRise = 0;
inline Bits multiply_add(Bits activations, Bits weights, Bits sum) {
  return Bits(vdotq_s32(int32x4_t(sum), int8x16_t(weights), int8x16_t(activations)));
}
#else
// Each lane holds two int16. x86's instruction for bytes would saturate, and is no faster once that is
// avoided.
constexpr bool kHasQuadDot = false;
constexpr uint32_t kWeightRise = 0;
inline Bits multiply_add(Bits a, Bits b, Bits sum) {
#if defined(WITH_AVX512)
  return sum + Bits(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(SIMD_avx2)
  return sum + Bits(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(WITH_NEON)
  return Bits(vpadalq_s16(int32x4_t(sum), vmulq_s16(int16x8_t(a), int16x8_t(b))));
#else
  const Bits products = Bits(UnsignedShorts(a) * UnsignedShorts(b));  // of two int8, so 16 bits hold them
  return sum + Bits(Ints(products << 16) >> 16) + Bits(Ints(products) >> 16);
#endif
}
#endif

inline Bits broadcast(uint32_t value) { return value + Bits{}; }

inline void accumulate(Bits activations, Bits weights, Bits& sum) {
  sum = multiply_add(activations, weights, sum);
  if constexpr (kHasQuadDot) return;  // there the barrier below would itself put the sums on the stack
#if defined(SIMD_avx2) || defined(__AVX512F__)
  asm volatile("" : "+v"(sum));  // or gcc gathers the products first, and spills them
#elif defined(WITH_NEON)
  asm volatile("" : "+w"(sum));
#endif
}

// Without a dot instruction a lane's four weights take two passes: bytes 0 and 2, and then 1 and 3.
constexpr int kInt8Passes = kHasQuadDot ? 1 : 2;

template <int Pass>
inline Bits load_int8_weights(const int8_t* from) {
  const Bits quads = load_as<Bits>(from);
  if constexpr (kHasQuadDot) return quads ^ kWeightRise * 0x01010101u;
  return Bits(Shorts(Pass ? UnsignedShorts(quads) : UnsignedShorts(quads) << 8) >> 8);
}

inline float finite_magnitude(const float* x, int64_t count) {
  Ints peaks = {};  // floats without their sign are ordered as their bits are, with NaN last
  for_vectors(count, [&](int64_t i, auto lanes) {
    const Ints bits = Ints(load_some(x + i, lanes)) & INT32_MAX;
    peaks = bits > peaks ? bits : peaks;
  });
  UNROLLED for (int distance = kLanes / 2; distance; distance /= 2) {
    Ints others;
    UNROLLED for (int lane = 0; lane < kLanes; ++lane) others[lane] = peaks[lane ^ distance];
    peaks = others > peaks ? others : peaks;
  }
  const int32_t peak = peaks[0];
  return peak < 0x7f800000 ? load_as<float>(&peak) : __builtin_nanf("");
}

inline Bits load_bits(const void* from, int64_t count) {
  Bits bits = {};
  std::memcpy(&bits, from, 4 * count);
  return bits;
}

RowScale quantize_row(const float* x, int64_t count, const StaticInput* fixed, float* prepared) {
  using Stored = std::conditional_t<kHasQuadDot, int8_t, int16_t>;
  typedef Stored Narrow __attribute__((vector_size(kLanes * sizeof(Stored))));
  const float peak = finite_magnitude(x, count), scale = peak / 127;
  const float divisor = fixed ? fixed->scale : scale > __FLT_MIN__ ? scale : __FLT_MIN__;
  const Vec offset = broadcast(fixed ? fixed->offset : 0.f), low = broadcast(-128.f), high = broadcast(127.f);
  Bits sums = {};
  for_vectors(count, [&](int64_t i, auto lanes) {
    Vec values = load_some(x + i, lanes) / divisor + offset;
    values = values < high ? values : high;
    values = values > low ? values : low;
    Ints whole = Ints(values + 0x1.8p23f) - Ints(broadcast(0x1.8p23f));  // to the nearest, ties to even
    for (int64_t lane = lanes; lane < kLanes; ++lane) whole[lane] = 0;
    sums += Bits(whole);
    Ints ordered = whole;
    if constexpr (!kHasQuadDot) {
      UNROLLED for (int lane = 0; lane < kLanes; ++lane) {
        ordered[lane] = whole[(lane & ~3) | (lane & 1) << 1 | (lane >> 1 & 1)];
      }
    }
    const Narrow narrowed = __builtin_convertvector(ordered, Narrow);
    std::memcpy(reinterpret_cast<Stored*>(prepared) + i, &narrowed, sizeof narrowed);
  });
  uint32_t sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return {fixed ? 1 + 0 * peak : scale, kWeightRise * sum};
}

void scale_sums(const ColumnScales& columns, RowScale row, int64_t count, float* sums) {
  for_vectors(count, [&](int64_t i, auto lanes) {
    Vec values = __builtin_convertvector(Ints(load_bits(sums + i, lanes) - row.excess), Vec);
    if (columns.integer_bias) {
      values += __builtin_convertvector(Ints(load_bits(columns.integer_bias + i, lanes)), Vec);
    }
    store_some(values * load_some(columns.scales + i, lanes) * row.scale, lanes, sums + i);
  });
}

}  // namespace
}  // namespace ascend_llm
