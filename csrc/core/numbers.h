// The 16-bit float formats, as storage. Arithmetic is always float32.
// Functions here are static: this header is also compiled with wider instruction sets.
#pragma once

#include <cstdint>
#include <cstring>

namespace ascend_llm {

struct BFloat16 {
  uint16_t bits;
};

struct Half {
  uint16_t bits;
};

template <class To, class From>
static inline To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

static inline float widen(float value) { return value; }

static inline float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

static inline float widen(Half value) {
  const uint32_t sign = uint32_t{value.bits & 0x8000u} << 16;
  const uint32_t magnitude = uint32_t{value.bits & 0x7fffu} << 13;
  if (magnitude >= 0x0f800000u) return bit_cast<float>(sign | 0x7f800000u | magnitude);  // Inf, NaN
  // The product moves the exponent's bias and normalises subnormals.
  return bit_cast<float>(sign | bit_cast<uint32_t>(bit_cast<float>(magnitude) * 0x1p112f));
}

// narrow() rounds to nearest, ties to even.
static inline void narrow(float value, float& out) { out = value; }

static inline void narrow(float value, BFloat16& out) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  out.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline void narrow(float value, Half& out) {
  const uint32_t sign = bit_cast<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t magnitude = bit_cast<uint32_t>(value) & 0x7fffffff;
  if (magnitude >= 0x47800000u) {  // 65536 and above
    out.bits = sign | (value != value ? 0x7e00 : 0x7c00);
  } else if (magnitude < 0x38800000u) {  // subnormal: floats near 0.5 are spaced as these are
    out.bits = sign | (bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - 0x3f000000u);
  } else {
    out.bits = sign | (magnitude - 0x38000000u + 0xfff + (magnitude >> 13 & 1)) >> 13;
  }
}

static inline int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

static inline int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

}  // namespace ascend_llm
