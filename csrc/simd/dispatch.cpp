#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace ascend_llm {

// clang-format off
namespace avx512_bf16 { extern const Arithmetic kArithmetic; }
namespace avx512 { extern const Arithmetic kArithmetic; }
namespace avx2 { extern const Arithmetic kArithmetic; }
namespace neon { extern const Arithmetic kArithmetic; }
namespace portable { extern const Arithmetic kArithmetic; }
// clang-format on

#if defined(__x86_64__)
namespace {

// __builtin_cpu_supports also asks whether the OS saves the registers, but gcc 9's lacks F16C and BF16.
[[maybe_unused]] bool has_avx2() {
  unsigned eax, ebx, ecx, edx;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
         __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
}

[[maybe_unused]] bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

[[maybe_unused]] bool has_avx512_bf16() {
  unsigned eax, ebx, ecx, edx;
  return has_avx512() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1u << 5);
}

}  // namespace
#endif

std::vector<const Arithmetic*> usable_arithmetic() {
  std::vector<const Arithmetic*> tables;
#ifdef BUILT_avx512_bf16
  if (has_avx512_bf16()) tables.push_back(&avx512_bf16::kArithmetic);
#endif
#ifdef BUILT_avx512
  if (has_avx512()) tables.push_back(&avx512::kArithmetic);
#endif
#ifdef BUILT_avx2
  if (has_avx2()) tables.push_back(&avx2::kArithmetic);
#endif
#ifdef BUILT_neon
  tables.push_back(&neon::kArithmetic);  // part of every ARMv8-A CPU
#endif
  tables.push_back(&portable::kArithmetic);
  return tables;
}

}  // namespace ascend_llm
