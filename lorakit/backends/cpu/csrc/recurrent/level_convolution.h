// The causal convolution of each channel. It is compiled for each level.
#pragma once

#include "../level/rowwise.h"
#include "arguments.h"

namespace lorakit {
namespace {

inline void copy_floats(float* target, const float* source, Index count) {
  __builtin_memcpy(target, source, count * sizeof(float));
}

// The inputs of the last `taps` tokens, as a ring in which the oldest gives way to the newest.
class Window {
 public:
  Window(const ConvolutionTask& task, float* memory) : taps_(task.taps), channels_(task.channels), memory_(memory) {
    const Index floats = (taps_ - 1) * channels_;
    if (task.state.read) {
      copy_floats(at(1), task.state.read, floats);
    } else {
      __builtin_memset(at(1), 0, floats * sizeof(float));
    }
  }

  // Tap 0 is the oldest.
  float* at(Index tap) const {
    const Index place = oldest_ + tap;
    return memory_ + (place < taps_ ? place : place - taps_) * channels_;
  }

  void push(const float* input, const float* gate) {
    float* newest = at(0);
    oldest_ = oldest_ + 1 < taps_ ? oldest_ + 1 : 0;
    if (!gate) return copy_floats(newest, input, channels_);
    for (Index i = 0; i < channels_; ++i) newest[i] = input[i] * gate[i];
  }

  void store(float* state) const {
    for (Index tap = 1; tap < taps_; ++tap) copy_floats(state + (tap - 1) * channels_, at(tap), channels_);
  }

 private:
  Index taps_;
  Index channels_;
  float* memory_;
  Index oldest_ = 0;
};

inline void convolve(const ConvolutionTask& task, float* scratch) {
  const Index channels = task.channels;
  Window window(task, scratch);
  const StateWrite* write = task.state.writes;
  for (Index row = 0; row < task.rows; ++row) {
    const Index start = row * task.input.stride;
    window.push(task.input.data + start, task.input_gate ? task.input_gate + start : nullptr);

    float* output = task.output.data + row * task.output.stride;
    copy_floats(output, task.bias, channels);
    if (task.shift) add(output, task.shift, 1, channels);
    for (Index tap = 0; tap < task.taps; ++tap) {
      const float* weight = task.weight.data + tap * task.weight.stride;
      const float* input = window.at(tap);
      for (Index i = 0; i < channels; ++i) output[i] += weight[i] * input[i];
    }
    if (task.output_gate) {
      for (Index i = 0; i < channels; ++i) output[i] *= task.output_gate[start + i];
    } else {
      activate(Activation::silu, output, nullptr, output, channels);
    }

    for (; write != task.state.writes_end && write->rows == row + 1; ++write)
      window.store(task.state.first + write->slot * task.state.slot_floats);
  }
}

}  // namespace
}  // namespace lorakit
