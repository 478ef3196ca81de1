#include "dispatch.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(BUILT_neon_dot) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ascend_llm {

// clang-format off
namespace avx512_bf16 { extern const Arithmetic kArithmetic; }
namespace avx512_vnni { extern const Int8Products kInt8Products; extern const Int4Products kInt4Products; }
namespace avx512 { extern const Arithmetic kArithmetic; }
namespace avx2 { extern const Arithmetic kArithmetic; }
namespace neon_dot { extern const Int8Products kInt8Products; extern const Int4Products kInt4Products; }
namespace neon { extern const Arithmetic kArithmetic; }
namespace portable { extern const Arithmetic kArithmetic; }
// clang-format on

namespace {

#if defined(__x86_64__)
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

[[maybe_unused]] bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

[[maybe_unused]] bool has_avx512_bf16() {
  unsigned eax, ebx, ecx, edx;
  return has_avx512_vnni() && __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1u << 5);
}
#elif defined(BUILT_neon_dot) && defined(__linux__)
bool has_neon_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
#elif defined(BUILT_neon_dot)
bool has_neon_dot() { return false; }
#endif

[[maybe_unused]] Arithmetic with_int8(Arithmetic table, const char* name, const Int8Products& int8,
                                      const Int4Products& int4) {
  table.name = name;
  table.int8 = int8;
  table.int4 = int4;
  return table;
}

}  // namespace

std::vector<const Arithmetic*> usable_arithmetic() {
  std::vector<const Arithmetic*> tables;
#ifdef BUILT_avx512_bf16
  if (has_avx512_bf16()) tables.push_back(&avx512_bf16::kArithmetic);
#endif
#if defined(BUILT_avx512_vnni) && defined(BUILT_avx512)
  static const Arithmetic vnni =
      with_int8(avx512::kArithmetic, "avx512_vnni", avx512_vnni::kInt8Products, avx512_vnni::kInt4Products);
  if (has_avx512_vnni()) tables.push_back(&vnni);
#endif
#ifdef BUILT_avx512
  if (has_avx512()) tables.push_back(&avx512::kArithmetic);
#endif
#ifdef BUILT_avx2
  if (has_avx2()) tables.push_back(&avx2::kArithmetic);
#endif
#ifdef BUILT_neon_dot
  static const Arithmetic dot =
      with_int8(neon::kArithmetic, "neon_dot", neon_dot::kInt8Products, neon_dot::kInt4Products);
  if (has_neon_dot()) tables.push_back(&dot);
#endif
#ifdef BUILT_neon
  tables.push_back(&neon::kArithmetic);  // part of every ARMv8-A CPU
#endif
  tables.push_back(&portable::kArithmetic);
  return tables;
}

bool prefers_one_stream() {
#if defined(__x86_64__)
  // By number, because older compilers have no names for these cores.
  unsigned eax, ebx, ecx, edx;
  if (!__builtin_cpu_is("amd") || !__get_cpuid(1, &eax, &ebx, &ecx, &edx)) return false;
  constexpr unsigned kZen3And4Family = 25;
  const unsigned family = (eax >> 8 & 0xf) + (eax >> 20 & 0xff), extended_model = eax >> 16 & 0xf;
  const bool zen4 = family == kZen3And4Family && (extended_model == 1 || extended_model >= 6);
  return zen4 || family > kZen3And4Family;
#else
  return false;
#endif
}

}  // namespace ascend_llm
