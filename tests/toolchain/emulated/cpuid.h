// A CPU with every feature that the dispatch asks for.
#pragma once

#define __builtin_cpu_supports(feature) true

constexpr unsigned bit_F16C = 1u << 29;

inline bool __get_cpuid_count(unsigned leaf, unsigned subleaf, unsigned* eax, unsigned* ebx, unsigned* ecx,
                              unsigned* edx) {
  *eax = leaf == 7 && subleaf == 1 ? 1u << 5 : 0;  // AVX512_BF16
  *ecx = leaf == 1 ? bit_F16C : 0;
  *ebx = *edx = 0;
  return true;
}

inline bool __get_cpuid(unsigned leaf, unsigned* eax, unsigned* ebx, unsigned* ecx, unsigned* edx) {
  return __get_cpuid_count(leaf, 0, eax, ebx, ecx, edx);
}
