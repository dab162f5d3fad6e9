// What the recurrent kernels work on. Like kernels.h, it has only plain structs.
#pragma once

#include "../kernels.h"

namespace lorakit {

// A float32 matrix within a wider one.
template <class Float>
struct Columns {
  Float* data;
  Index stride;
};

// After `rows` rows of a span, its state goes to `slot`.
struct StateWrite {
  Index rows;
  Index slot;
};

// One task's part of a span's state. That part of slot s starts at first + s * slot_floats.
struct StatePart {
  float* first;
  Index slot_floats;
  const float* read;  // null at the start of a sequence
  const StateWrite* writes;
  const StateWrite* writes_end;
};

// Some channels of one span. Their state is [taps - 1, channels], with the oldest input first.
struct ConvolutionTask {
  Index rows;
  Index channels;
  Index taps;
  Columns<const float> weight;  // a row for each tap
  const float* bias;
  const float* shift;  // null, or what an adapter adds to the bias
  Columns<const float> input;
  // Both have the input's stride. If they are null, the result goes through SiLU instead.
  const float* input_gate;
  const float* output_gate;
  Columns<float> output;
  StatePart state;
};

// What one token does to one head, apart from its vectors.
struct ScanStep {
  float decay;
  float strength;  // multiplies what is written
};

// One head of one span. The layout of its state, key_size * value_size floats, is the level's own.
struct ScanTask {
  Index rows;
  Index key_size;
  Index value_size;
  const float* queries;
  const float* keys;
  const float* values;
  Index input_stride;
  const ScanStep* steps;
  bool is_delta;  // whether the state's own value at the key is first taken off the value
  float skip;     // how much of the value goes straight to the output
  Columns<float> output;
  StatePart state;
};

// No level scans more of a head's values at once.
constexpr Index kWidestStrip = 4 * kPanelWidth;

}  // namespace lorakit
