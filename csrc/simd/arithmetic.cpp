// Compiled once for each instruction set, with -DSIMD=name -DSIMD_name and that set's flags.
// All code here has internal linkage and calls no inline library function: the linker could otherwise
// pick this file's wide copy of such a function for a CPU that cannot run it.
#include "nibbles.h"
#include "products.h"
#include "recurrence.h"
#include "rows.h"

#define QUOTED_NOW(name) #name
#define QUOTED(name) QUOTED_NOW(name)

namespace ascend_llm::SIMD {

extern constexpr Int8Products kInt8Products = {quantize_row, multiply<int8_t>, scale_sums};
extern constexpr Int4Products kInt4Products = {kLongestBlock, quantize_blocks, finite_magnitude,
                                               multiply_int4};

// These two add only an int8 instruction to another set, whose table dispatch.cpp borrows.
#if !defined(SIMD_avx512_vnni) && !defined(SIMD_neon_dot)
extern const Arithmetic kArithmetic = {
    QUOTED(SIMD), kProducts<float>, kProducts<Half>, kProducts<BFloat16>, kInt8Products, kInt4Products,
    add_scaled,   rms_norm,         swiglu,          sigmoid_gate,        convolve,      delta_update,
    delta_write,  finite_max,       exp_and_sum,     mass_from,           collect,
};
#endif

}  // namespace ascend_llm::SIMD
