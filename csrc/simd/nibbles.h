// Products with 4-bit weights. A block's integer sum is exact, and the blocks are added in ascending order.
#pragma once

#include "products.h"

namespace ascend_llm {
namespace {

// Without a dot instruction, products are summed in 16 bits, which hold eight pairs of 15 * 127.
constexpr int64_t kLongestBlock = kHasQuadDot ? 128 : 32;

// Each lane has four weights from 0 to 15, and four signed activations.
inline Bits add_nibble_products(Bits activations, Bits weights, Bits sum) {
#if defined(SIMD_avx512_vnni) || defined(SIMD_avx512_bf16) || defined(SIMD_neon_dot)
  return multiply_add(activations, weights, sum);
#else
#if defined(WITH_AVX512)
  const UnsignedShorts pairs = UnsignedShorts(_mm512_maddubs_epi16(__m512i(weights), __m512i(activations)));
#elif defined(SIMD_avx2)
  const UnsignedShorts pairs = UnsignedShorts(_mm256_maddubs_epi16(__m256i(weights), __m256i(activations)));
#elif defined(WITH_NEON)
  const int8x16_t a = int8x16_t(activations), w = int8x16_t(weights);
  const UnsignedShorts pairs =
      UnsignedShorts(vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(w)), vmull_high_s8(a, w)));
#else
  const UnsignedShorts a = UnsignedShorts(activations), w = UnsignedShorts(weights);
  const UnsignedShorts pairs =
      UnsignedShorts(Shorts(a << 8) >> 8) * (w & 15) + UnsignedShorts(Shorts(a) >> 8) * (w >> 8);
#endif
  Bits total = Bits(UnsignedShorts(sum) + pairs);
#if defined(SIMD_avx2) || defined(__AVX512F__)
  asm volatile("" : "+v"(total));  // or gcc gathers the products first, and spills them
#endif
  return total;
#endif
}

inline Vec block_total(Bits sum) {
  if constexpr (!kHasQuadDot) {
#if defined(WITH_AVX512) || defined(SIMD_avx2)
    sum = multiply_add(sum, broadcast(0x10001u), Bits{});
#else
    sum = Bits(Ints(sum << 16) >> 16) + Bits(Ints(sum) >> 16);
#endif
  }
  return __builtin_convertvector(Ints(sum), Vec);
}

inline Vec load_scales(const int8_t* panel, ScaleType type, int64_t first) {
  if (type == ScaleType::kBFloat16) return load(reinterpret_cast<const BFloat16*>(panel) + first);
  if (type == ScaleType::kFloat16) return load(reinterpret_cast<const Half*>(panel) + first);
  return load(reinterpret_cast<const float*>(panel) + first);
}

inline Vec load_zeros(const int8_t* from) {
#if defined(WITH_AVX512)
  const Ints whole = Ints(_mm512_maskz_cvtepu8_epi32(kAllLanes, load_as<__m128i>(from)));
#elif defined(SIMD_avx2)
  const Ints whole = Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<int64_t>(from))));
#else
  const Ints whole = {from[0], from[1], from[2], from[3]};
#endif
  return __builtin_convertvector(whole, Vec);
}

void quantize_blocks(const float* x, int64_t depth, int64_t block, const float* peak, int8_t* prepared,
                     float* rest) {
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  BlockScale* scales = reinterpret_cast<BlockScale*>(prepared + depth);
  for (int64_t start = 0; start < depth; start += block) {
    const float scale = (peak ? *peak : finite_magnitude(x + start, block)) / 127;
    const float factor = scale > __FLT_MIN__ ? 1 / scale : 0;  // a NaN scale reaches the result by itself
    Bits sums = {};
    for_vectors(block, [&](int64_t i, auto lanes) {
      const Vec values = load_some(x + start + i, lanes), rounder = broadcast(0x1.8p23f);
      const Vec raised = values * factor + rounder;  // rounds to the nearest, ties to even
      const Bits whole = Bits(raised) - Bits(rounder);
      sums += whole;
      const Bytes narrowed = __builtin_convertvector(Ints(whole), Bytes);
      std::memcpy(prepared + start + i, &narrowed, lanes);
      if (rest) store_some(values - (raised - rounder) * scale, lanes, rest + start + i);
    });
    uint32_t sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    *scales++ = {scale, static_cast<float>(static_cast<int32_t>(sum))};
  }
}

// For each block, `totals` gains (sum - zero * the activations' sum) * both scales.
template <int Rows, int Panels>
__attribute__((noinline)) void multiply_int4_tile(const Int4Product& product, int64_t row, int64_t panel,
                                                  SharedPrefetch& shared_prefetch) {
  constexpr int kVectors = Panels * kPanelVectors;
  constexpr bool kSplitsHalves = kHasQuadDot && Rows * kVectors <= 4;  // for more sums in flight
  const Int4Layout layout = product.layout;
  const int64_t block = product.block, row_stride = product.terms * product.x_stride;
  const int64_t blocks_in_group = layout.depth / layout.groups / block;
  const int8_t* first = product.panels + panel * layout.panel_bytes;
  const auto panel_of = [&](int v) { return first + v / kPanelVectors * layout.panel_bytes; };
  const bool streams = product.one_stream && product.rows <= kMaxRows;
  const bool is_memory_bound = streams || Rows <= kMemoryBoundRows;
  // Side by side, the panels are read at once. So each fetches the one that will take its place.
  const uintptr_t lead =
      streams ? kOneStreamLeadBytes
      : panel + Panels < product.panel_count
          ? Panels * layout.panel_bytes
          : reinterpret_cast<uintptr_t>(product.upcoming) - reinterpret_cast<uintptr_t>(first);
  SharedPrefetch upcoming = shared_prefetch;
  const auto fetch = [&](int64_t at) __attribute__((always_inline)) {
    UNROLLED for (int p = 0; p < Panels; ++p) {
      if (is_memory_bound) {
        prefetch(reinterpret_cast<uintptr_t>(first) + p * layout.panel_bytes + at + lead);
      } else {
        upcoming.advance();
      }
    }
  };
  for (int64_t at = 0; at < layout.values_at; at += kCacheLine) fetch(at);

  Vec totals[Rows][kVectors];
  UNROLLED for (int i = 0; i < Rows * kVectors; ++i) totals[i / kVectors][i % kVectors] = Vec{};
  for (int64_t term = 0; term < product.terms; ++term) {
    const int8_t* x = product.x + row * row_stride + term * product.x_stride;
    const int8_t* block_scales = x + layout.depth;
    int64_t at = layout.values_at;
    for (int64_t group = 0; group < layout.groups; ++group) {
      for (int64_t b = 0; b < blocks_in_group; ++b, block_scales += sizeof(BlockScale)) {
        Bits sums[1 + kSplitsHalves][Rows][kVectors];
        UNROLLED for (int i = 0; i < Rows * kVectors; ++i) {
          sums[0][i / kVectors][i % kVectors] = Bits{};
          sums[kSplitsHalves][i / kVectors][i % kVectors] = Bits{};
        }
        const int8_t* end = x + block;
        do {
          fetch(at);
          UNROLLED for (int half = 0; half < 2; ++half) {
            Bits weights[kVectors];
            UNROLLED for (int v = 0; v < kVectors; ++v) {
              const Bits both = load_as<Bits>(panel_of(v) + at + v % kPanelVectors * 4 * kLanes);
              weights[v] = both >> 4 * half & 0x0f0f0f0fu;
            }
            UNROLLED for (int r = 0; r < Rows; ++r) {
              const Bits activations = broadcast(load_as<uint32_t>(x + r * row_stride + 4 * half));
              UNROLLED for (int v = 0; v < kVectors; ++v) {
                Bits& sum = sums[half * kSplitsHalves][r][v];
                sum = add_nibble_products(activations, weights[v], sum);
              }
            }
            if constexpr (!kSplitsHalves)
              asm volatile("" ::: "memory");  // no register is left to keep `both`
          }
          at += kInt4Step * kPanelWidth / 2;
        } while ((x += kInt4Step) < end);

        UNROLLED for (int v = 0; v < kVectors; ++v) {
          const int64_t column = group * kPanelWidth + v % kPanelVectors * kLanes;
          const Vec scales = load_scales(panel_of(v), layout.scale_type, column);
          const Vec zeros =
              layout.zeros_at ? load_zeros(panel_of(v) + layout.zeros_at + column) : broadcast(kInt4Middle);
          UNROLLED for (int r = 0; r < Rows; ++r) {
            const BlockScale& own = *reinterpret_cast<const BlockScale*>(block_scales + r * row_stride);
            const Vec whole =
                block_total(kSplitsHalves ? sums[0][r][v] + sums[kSplitsHalves][r][v] : sums[0][r][v]);
            totals[r][v] = fma(fma(-zeros, broadcast(own.sum), whole), scales * own.scale, totals[r][v]);
          }
        }
      }
    }
  }

  shared_prefetch = upcoming;
  float* out = product.out + row * product.out_stride + panel * kPanelWidth;
  UNROLLED for (int r = 0; r < Rows; ++r) {
    UNROLLED for (int v = 0; v < kVectors; ++v)
        store(totals[r][v], out + r * product.out_stride + v * kLanes);
  }
}

void multiply_int4(const Int4Product& product) {
  // Unpacking takes registers, so a tile has fewer sums than a float one.
  // On x86 without VNNI, each product also passes through one.
  constexpr int kInt4Sums = kLanes > 4 && !kHasQuadDot ? kSums * 2 / 3 : kSums * 5 / 6;
  constexpr int kInt4Rows = kInt4Sums / kPanelVectors > 5 ? 5 : kInt4Sums / kPanelVectors;
  const bool streams = product.one_stream && product.rows <= kMaxRows;
  const int64_t row_tiles = ceil_div(product.rows, kInt4Rows);
  const uintptr_t upcoming = reinterpret_cast<uintptr_t>(product.upcoming);
  const uintptr_t half = product.panel_count * product.layout.panel_bytes / 2;
  SharedPrefetch shared{upcoming, upcoming + half, kCacheLine / (row_tiles ? row_tiles : 1)};
  for_row_tiles<kInt4Rows>(product.rows, [&](auto rows, int64_t row) {
    constexpr int kRows = decltype(rows)::value, kPanels = panels_per_tile(kRows, kInt4Sums);
    int64_t panel = 0;
    for (; !streams && panel + kPanels <= product.panel_count; panel += kPanels) {
      multiply_int4_tile<kRows, kPanels>(product, row, panel, shared);
    }
    for (; panel < product.panel_count; ++panel) multiply_int4_tile<kRows, 1>(product, row, panel, shared);
  });
}

}  // namespace
}  // namespace ascend_llm
