#pragma once

#include <vector>

#include "arithmetic.h"

namespace ascend_llm {

// The tables that were built and that this CPU can run, fastest first.
std::vector<const Arithmetic*> usable_arithmetic();

}  // namespace ascend_llm
