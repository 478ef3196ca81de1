// The AVX-512 intrinsics that the kernels use, lane by lane, after the pseudocode in Intel's manual.
#pragma once

#include <cfloat>
#include <cstdint>

typedef float __m512 __attribute__((vector_size(64)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef short __m512bh __attribute__((vector_size(64)));
typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m128i __attribute__((vector_size(16)));

namespace {
namespace emulated {

typedef uint8_t Bytes __attribute__((vector_size(64)));
typedef uint16_t Words __attribute__((vector_size(32)));
typedef uint32_t Doublewords __attribute__((vector_size(64)));

inline float flushed(float value) { return __builtin_fabsf(value) < FLT_MIN ? value * 0 : value; }

inline float from_bfloat16(uint16_t word) {
  const uint32_t bits = uint32_t{word} << 16;
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

inline float from_half(uint16_t word) {
  const int exponent = word >> 10 & 31, fraction = word & 1023;
  float size = fraction ? __builtin_nanf("") : __builtin_inff();
  if (exponent < 31) size = (exponent ? int64_t{1024 + fraction} << (exponent - 1) : fraction) * 0x1p-24f;
  return word >> 15 ? -size : size;
}

}  // namespace emulated

// Out of line, or the unrolled tiles take minutes to compile.
#define EMULATED [[maybe_unused]] __attribute__((noinline))

EMULATED __m512 _mm512_fmadd_ps(__m512 a, __m512 b, __m512 c) {
  for (int lane = 0; lane < 16; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}

EMULATED __m512 _mm512_maskz_cvtph_ps(uint16_t mask, __m256i halves) {
  __m512 result = {};
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) result[lane] = emulated::from_half(emulated::Words(halves)[lane]);
  }
  return result;
}

EMULATED __m512i _mm512_maskz_cvtepu16_epi32(uint16_t mask, __m256i words) {
  emulated::Doublewords result = {};
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) result[lane] = emulated::Words(words)[lane];
  }
  return __m512i(result);
}

EMULATED __m512i _mm512_maskz_cvtepu8_epi32(uint16_t mask, __m128i bytes) {
  typedef uint8_t Sixteen __attribute__((vector_size(16)));
  emulated::Doublewords result = {};
  for (int lane = 0; lane < 16; ++lane) {
    if (mask >> lane & 1) result[lane] = Sixteen(bytes)[lane];
  }
  return __m512i(result);
}

// The bytes of a are unsigned, and those of b signed. Each pair's sum saturates.
EMULATED __m512i _mm512_maddubs_epi16(__m512i a, __m512i b) {
  using emulated::Bytes;
  __m512bh result = {};
  for (int lane = 0; lane < 32; ++lane) {
    int sum = 0;
    for (int i = 2 * lane; i < 2 * lane + 2; ++i) sum += Bytes(a)[i] * static_cast<int8_t>(Bytes(b)[i]);
    result[lane] = sum > INT16_MAX ? INT16_MAX : sum < INT16_MIN ? INT16_MIN : sum;
  }
  return __m512i(result);
}

EMULATED __m512i _mm512_madd_epi16(__m512i a, __m512i b) {
  emulated::Doublewords result = {};
  for (int i = 0; i < 32; ++i) result[i / 2] += __m512bh(a)[i] * __m512bh(b)[i];
  return __m512i(result);
}

// The bytes of a are unsigned, and those of b signed.
EMULATED __m512i _mm512_dpbusd_epi32(__m512i sum, __m512i a, __m512i b) {
  using namespace emulated;
  Doublewords result = Doublewords(sum);
  for (int i = 0; i < 64; ++i) result[i / 4] += Bytes(a)[i] * static_cast<int8_t>(Bytes(b)[i]);
  return __m512i(result);
}

// Adds the odd product and then the even one, rounding each sum. Subnormals count as zero, in and out.
EMULATED __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  using namespace emulated;
  for (int i = 31; i >= 0; --i) {
    const float first = flushed(from_bfloat16(a[i])), second = flushed(from_bfloat16(b[i]));
    sum[i / 2] = flushed(__builtin_fmaf(first, second, flushed(sum[i / 2])));
  }
  return sum;
}

}  // namespace
