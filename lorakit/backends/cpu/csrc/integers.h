// The layout of integer products, and what each instruction level provides for them. As in kernels.h, only plain
// structs live here.
//
// A product's inputs are cut into runs. Within a run, a row's inputs and an output's weights are each int16 times one
// scale, and their products are summed in int32. The scales bound the L2 norm of both sides, so by Cauchy-Schwarz no
// sum can overflow, whatever the data. Integer sums are exact, so their order changes no bit.
#pragma once

#include "kernels.h"

namespace lorakit {

constexpr Index kLongestRun = 256;
constexpr Index kLargestWeightNorm = 32767;
constexpr Index kLargestInputNorm = 65535;
static_assert(kLargestWeightNorm * kLargestInputNorm <= INT32_MAX);

// One row's run of inputs. It is padded with zeros to whole groups.
struct InputRun {
  std::int16_t values[kLongestRun];
  float scale;
  char rest_of_line[kLineBytes - sizeof(float)];
};

// A panel is its runs, one after another. A run has a header, whose first line holds each output's float32 scale, and
// then its groups of inputs. Widened to int16, a group is 16 lines, each with a pair of neighbouring inputs of each
// output. It is stored as four steps, and step s widens to the pairs s, s + 4, s + 8 and s + 12.
constexpr Index kGroupInputs = 32;
constexpr Index kGroupPairs = kGroupInputs / 2;
constexpr Index kGroupSteps = 4;

template <Format format>
struct Layout;

// Three lines hold a pair each, in the upper 12 bits of their int16. The lower 4 bits are the fourth pair's, with the
// highest in the first line.
template <>
struct Layout<Format::int12> {
  static constexpr Index kHeaderLines = 1;
  static constexpr Index kStepLines = 3;
};

// Two lines hold the first two pairs in the low bytes of their int16, and the other two in the high bytes. A weight is
// its byte times its group's multiplier. Those are unsigned bytes in the header, four groups to a line.
template <>
struct Layout<Format::int8> {
  static constexpr Index kHeaderLines = 3;
  static constexpr Index kStepLines = 2;
};

template <Format format>
constexpr Index kHeaderBytes = Layout<format>::kHeaderLines * kLineBytes;
template <Format format>
constexpr Index kStepBytes = Layout<format>::kStepLines * kLineBytes;
template <Format format>
constexpr Index kGroupBytes = kGroupSteps * kStepBytes<format>;

// A weight so much larger than the rest of its run that it is kept apart, and multiplied in float32.
struct Outlier {
  std::int32_t output;
  std::int32_t input;
  float weight;
};

struct IntegerKernels {
  // Rounds one row of the product's input. Its run r goes to runs[r * stride].
  void (*round)(const Product& product, Index row, InputRun* runs, Index stride);
  // Takes the rounded input, and leaves the outliers out. For each row, `scratch` holds kWidestTile floats.
  void (*multiply)(const Product& product, float* scratch);
  AttentionKernels attention;
};

}  // namespace lorakit
