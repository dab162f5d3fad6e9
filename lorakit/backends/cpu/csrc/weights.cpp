#include "weights.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace lorakit {
namespace {

float element(const MatrixSource& source, Index index) {
  if (source.format == Format::float32) return static_cast<const float*>(source.data)[index];
  return std::bit_cast<float>(std::uint32_t{static_cast<const std::uint16_t*>(source.data)[index]} << 16);
}

// Within an int8 panel.
Index scale_offset(Index output, Index input) {
  const Index group = input / kGroupInputs;
  return group / 2 * kSectionBytes + output % kPanelWidth * 4 + group % 2 * 2;
}

Index byte_offset(Index output, Index input) {
  const Index section = input / (2 * kGroupInputs), within = input % (2 * kGroupInputs);
  return section * kSectionBytes + kLineBytes + within * kPanelWidth + output % kPanelWidth;
}

}  // namespace

Index MatrixSource::panel_bytes() const { return divide_up(inputs * element_bytes(format), 4) * kLineBytes; }

Index MatrixSource::packed_bytes() const { return checked_product(divide_up(outputs, kPanelWidth), panel_bytes()); }

Matrix::Matrix(Arena& arena, const std::vector<MatrixSource>& parts, std::vector<float> bias, bool quantize)
    : bias_(std::move(bias)) {
  require(!parts.empty(), "a matrix needs at least one part");
  inputs_ = parts[0].inputs;
  format_ = parts[0].format;
  panel_bytes_ = parts[0].panel_bytes();
  for (const MatrixSource& part : parts) {
    require(part.outputs > 0 && part.inputs > 0, "a matrix cannot be empty");
    require(part.inputs == inputs_ && part.format == format_, "the parts of a matrix differ in inputs or type");
    outputs_ += part.outputs;
  }
  if (quantize) {
    format_ = Format::int8;
    panel_bytes_ = divide_up(inputs_, 2 * kGroupInputs) * kSectionBytes;
  }
  require(bias_.empty() || std::ssize(bias_) == outputs_, "the bias does not match the outputs");
  data_ = arena.allocate(bytes());
  Index first_output = 0;
  for (const MatrixSource& part : parts) {
    pack(part, first_output);
    first_output += part.outputs;
  }
}

char* Matrix::first_word(Index output) const {
  return data_.get() + output / kPanelWidth * panel_bytes_ + output % kPanelWidth * 4;
}

// In both float formats, packing moves 4-byte words. Padding stays zero, as the arena gave it.
void Matrix::pack(const MatrixSource& part, Index first_output) {
  if (format_ == Format::int8) {
#ifdef _OPENMP
#pragma omp parallel for
#endif
    for (Index row = 0; row < part.outputs; ++row) quantize_row(part, row, first_output + row);
    return;
  }
  const Index row_bytes = inputs_ * element_bytes(format_), words = row_bytes / 4;
  for (Index row = 0; row < part.outputs; ++row) {
    const char* source = static_cast<const char*>(part.data) + row * row_bytes;
    char* target = first_word(first_output + row);
    for (Index word = 0; word < words; ++word) std::memcpy(target + word * kLineBytes, source + word * 4, 4);
    if (row_bytes % 4) std::memcpy(target + words * kLineBytes, source + words * 4, 2);
  }
}

// The scale is rounded up, so that the largest weight still fits. A weight that is not finite makes its scale so.
void Matrix::quantize_row(const MatrixSource& part, Index row, Index output) {
  char* panel = data_.get() + output / kPanelWidth * panel_bytes_;
  for (Index first = 0; first < inputs_; first += kGroupInputs) {
    const Index count = std::min(kGroupInputs, inputs_ - first);
    float weights[kGroupInputs];
    std::uint32_t largest = 0;
    for (Index i = 0; i < count; ++i) {
      weights[i] = element(part, row * inputs_ + first + i);
      largest = std::max(largest, std::bit_cast<std::uint32_t>(weights[i]) & 0x7fffffffu);
    }
    const bool is_finite = largest < 0x7f800000u;
    const std::uint16_t bits =
        is_finite ? (std::bit_cast<std::uint32_t>(std::bit_cast<float>(largest) / 127) + 0xffff) >> 16 : 0x7fc0;
    std::memcpy(panel + scale_offset(output, first), &bits, 2);
    const float scale = std::bit_cast<float>(std::uint32_t{bits} << 16);
    if (!is_finite || scale == 0) continue;
    char* bytes = panel + byte_offset(output, first);
    for (Index i = 0; i < count; ++i) bytes[i * kPanelWidth] = char(int(weights[i] / scale + 128.5f) - 128);
  }
}

void Matrix::read_row(Index output, float* target) const {
  if (format_ == Format::int8) {
    const char* panel = data_.get() + output / kPanelWidth * panel_bytes_;
    for (Index input = 0; input < inputs_; ++input) {
      std::uint16_t bits;
      std::memcpy(&bits, panel + scale_offset(output, input), 2);
      target[input] = std::int8_t(panel[byte_offset(output, input)]) * std::bit_cast<float>(std::uint32_t{bits} << 16);
    }
    return;
  }
  const char* source = first_word(output);
  for (Index input = 0; input < inputs_; ++input) {
    std::uint32_t bits;
    if (format_ == Format::float32) {
      std::memcpy(&bits, source + input * kLineBytes, 4);
    } else {
      std::memcpy(&bits, source + input / 2 * kLineBytes, 4);
      bits = input % 2 ? bits & 0xffff0000u : bits << 16;
    }
    std::memcpy(target + input, &bits, 4);
  }
}

Product Matrix::product(const float* input, Index input_stride, Index rows, float* output, Index output_stride) const {
  return {.input = input,
          .input_stride = input_stride,
          .rows = rows,
          .depth = inputs_,
          .panels = data_.get(),
          .panel_bytes = panel_bytes_,
          .format = format_,
          .bias = bias_.empty() ? nullptr : bias_.data(),
          .output = output,
          .output_stride = output_stride,
          .columns = outputs_,
          .accumulate = false,
          .scale = 1};
}

}  // namespace lorakit
