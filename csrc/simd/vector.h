// The vector type of the instruction set being compiled, and the few operations that need intrinsics.
// The rest (+, *, ?:, shifts) comes from the compiler's vector extensions.
#pragma once

#include "../core/numbers.h"

#if defined(SIMD_avx512) || defined(SIMD_avx512_vnni) || defined(SIMD_avx512_bf16)
#define WITH_AVX512
#elif defined(SIMD_neon) || defined(SIMD_neon_dot)
#define WITH_NEON
#endif

#define UNROLLED _Pragma("GCC unroll 24")

#if defined(SIMD_avx2) || defined(WITH_AVX512)
#include <immintrin.h>
#elif defined(WITH_NEON)
#include <arm_neon.h>
#endif

namespace ascend_llm {
namespace {

// kSums is how many registers a tile may fill with sums; the others hold weights and activations.
#if defined(WITH_AVX512)
constexpr int kLanes = 16, kSums = 24;
#elif defined(SIMD_avx2)
constexpr int kLanes = 8, kSums = 12;
#elif defined(WITH_NEON)
constexpr int kLanes = 4, kSums = 24;
#else
constexpr int kLanes = 4, kSums = 12;
#endif

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));

template <class Vector>
inline Vector load_as(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// With memcpy, gcc moves a tile's sums through the stack or the integer registers.
typedef float UnalignedVec __attribute__((vector_size(kLanes * 4), aligned(4), may_alias));
inline Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
inline void store(Vec vector, float* to) { *reinterpret_cast<UnalignedVec*>(to) = vector; }
inline Vec broadcast(float value) { return value - Vec{}; }  // subtraction keeps the sign of zero

#if defined(WITH_AVX512)

// The masked forms compile to the plain instructions, without gcc 12's false warning about them.
constexpr uint16_t kAllLanes = 0xffff;
inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec load(const Half* from) { return _mm512_maskz_cvtph_ps(kAllLanes, load_as<__m256i>(from)); }
inline Vec load(const BFloat16* from) {
  return Vec(Bits(_mm512_maskz_cvtepu16_epi32(kAllLanes, load_as<__m256i>(from))) << 16);
}

#elif defined(SIMD_avx2)

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec load(const Half* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
inline Vec load(const BFloat16* from) {
  return Vec(Bits(_mm256_cvtepu16_epi32(load_as<__m128i>(from))) << 16);
}

#elif defined(WITH_NEON)

inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec load(const Half* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
inline Vec load(const BFloat16* from) { return Vec(vshll_n_u16(load_as<uint16x4_t>(from), 16)); }

#else

inline Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
template <class T>
inline Vec load(const T* from) {
  return Vec{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])};
}

#endif

// sum += a * b, here and in the sum's own register. Left alone, gcc reorders a tile's products, or picks the
// form of the instruction that overwrites a factor, and then spills the sums.
inline void accumulate(Vec a, Vec b, Vec& sum) {
#if defined(SIMD_avx2) || (defined(__AVX512F__) && !defined(SIMD_portable))
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = fma(a, b, sum);
#endif
#if defined(WITH_NEON)
  asm volatile("" : "+w"(sum));
#endif
}

#if defined(SIMD_avx512_bf16)
constexpr bool kHasPairDot = true;
// Each lane holds two bfloat16; adds both products to that lane's sum.
inline Vec pair_dot(Bits a, Bits b, Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)); }
#else
constexpr bool kHasPairDot = false;
#endif

}  // namespace
}  // namespace ascend_llm
