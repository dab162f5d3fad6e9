// Lets a group of inputs whose weights are all unusually large or small trade a power of two with them, as
// integer_weights.cpp does for single inputs. Within a group, that could not be done without changing codes.
#pragma once

#include "codes.h"

namespace lorakit {

// What each input is multiplied by, and its weights are divided by. It is padded to whole groups of the integer loops.
std::vector<float> balancing_factors(const NarrowScheme& scheme, const std::vector<NarrowRow>& rows);

}  // namespace lorakit
