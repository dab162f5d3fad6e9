// One output's run of weights, to and from its integer codes. The run is padded with zeros to whole groups.
#pragma once

#include "../integers.h"

namespace lorakit {

// The largest and the sum of some absolute values. The sum is not finite if one of them is not.
struct Sizes {
  float peak;
  float sum;
};

Sizes sizes_of(const float* weights, Index count);

// `words` is the output's place in the run's first line. A weight that is not finite makes the run's scale NaN.
void encode_run(Format format, const float* weights, Index groups, Sizes sizes, char* words);
void decode_run(Format format, const char* words, Index groups, float* weights);

}  // namespace lorakit
