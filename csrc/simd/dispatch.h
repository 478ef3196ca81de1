#pragma once

#include <vector>

#include "arithmetic.h"

namespace ascend_llm {

// The tables that were built and that this CPU can run, fastest first.
std::vector<const Arithmetic*> usable_arithmetic();

// Whether a core of this CPU reads memory fastest as one stream. Zen 4 and 5 then decode 5 to 25% faster
// than with a stream for each panel.
bool prefers_one_stream();

}  // namespace ascend_llm
