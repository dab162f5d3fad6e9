#include "weights.h"

#include <cstring>

namespace lorakit {
namespace {

std::vector<SourceRow> rows_of(const std::vector<MatrixSource>& parts) {
  std::vector<SourceRow> rows;
  for (const MatrixSource& part : parts) {
    const Index row_bytes = part.inputs * element_bytes(part.format);
    for (Index row = 0; row < part.outputs; ++row)
      rows.push_back({static_cast<const char*>(part.data) + row * row_bytes, part.format});
  }
  return rows;
}

}  // namespace

Index MatrixSource::panel_bytes() const { return divide_up(inputs * element_bytes(format), 4) * kLineBytes; }

Index MatrixSource::packed_bytes() const { return checked_product(divide_up(outputs, kPanelWidth), panel_bytes()); }

Matrix::Matrix(Arena& arena, const std::vector<MatrixSource>& parts, std::vector<float> bias,
               std::optional<Format> rounding) {
  require(!parts.empty(), "a matrix needs at least one part");
  inputs_ = parts[0].inputs;
  format_ = parts[0].format;
  panel_bytes_ = parts[0].panel_bytes();
  for (const MatrixSource& part : parts) {
    require(part.outputs > 0 && part.inputs > 0, "a matrix cannot be empty");
    require(part.inputs == inputs_ && part.format == format_, "the parts of a matrix differ in inputs or type");
    outputs_ += part.outputs;
  }
  keep_bias(std::move(bias));
  if (rounding) {
    require(outputs_ <= INT32_MAX && inputs_ <= INT32_MAX, "a size is too large");
    format_ = *rounding;
    integers_.emplace(format_, inputs_);
    panel_bytes_ = integers_->panel_bytes();
  }
  data_ = arena.allocate(divide_up(outputs_, kPanelWidth) * panel_bytes_);
  if (integers_) {
    integers_->pack(rows_of(parts), data_.get());
    return;
  }
  Index first_output = 0;
  for (const MatrixSource& part : parts) {
    pack(part, first_output);
    first_output += part.outputs;
  }
}

Matrix::Matrix(Arena& arena, NarrowScheme scheme, const std::vector<NarrowRow>& rows, std::vector<float> bias,
               bool exact)
    : outputs_(std::ssize(rows)), inputs_(scheme.inputs), format_(scheme.format) {
  require(outputs_ > 0, "a matrix cannot be empty");
  require(outputs_ <= INT32_MAX, "a size is too large");
  keep_bias(std::move(bias));
  const auto packing = !exact && suits_integers(scheme) ? integer_packing : exact_packing;
  narrow_ = packing(std::move(scheme));
  panel_bytes_ = narrow_->panel_bytes();
  data_ = arena.allocate(divide_up(outputs_, kPanelWidth) * panel_bytes_);
  narrow_->pack(rows, data_.get());
}

Matrix::Matrix(const std::vector<Matrix>& parts) {
  require(!parts.empty(), "a matrix needs at least one part");
  inputs_ = parts[0].inputs_;
  for (const Matrix& part : parts) {
    require(part.inputs_ == inputs_, "the parts of a matrix differ in inputs");
    stacked_.insert(stacked_.end(), part.parts().begin(), part.parts().end());
    outputs_ += part.outputs_;
  }
}

void Matrix::keep_bias(std::vector<float> bias) {
  require(bias.empty() || std::ssize(bias) == outputs_, "the bias does not match the outputs");
  bias_ = std::move(bias);
  bias_.resize(round_up(std::ssize(bias_), kPanelWidth));
}

Index Matrix::bytes() const {
  Index bytes = divide_up(outputs_, kPanelWidth) * panel_bytes_;
  if (integers_) bytes += integers_->bytes();
  if (narrow_) bytes += narrow_->bytes();
  for (const Matrix& part : stacked_) bytes += part.bytes();
  return bytes;
}

std::span<const std::int32_t> Matrix::input_order() const {
  if (!narrow_) return {};
  return narrow_->scheme().order;
}

char* Matrix::first_word(Index output) const {
  return data_.get() + output / kPanelWidth * panel_bytes_ + output % kPanelWidth * 4;
}

// In both float formats, packing moves 4-byte words. Padding stays zero, as the arena gave it.
void Matrix::pack(const MatrixSource& part, Index first_output) {
  const Index row_bytes = inputs_ * element_bytes(format_), words = row_bytes / 4;
  for (Index row = 0; row < part.outputs; ++row) {
    const char* source = static_cast<const char*>(part.data) + row * row_bytes;
    char* target = first_word(first_output + row);
    for (Index word = 0; word < words; ++word) std::memcpy(target + word * kLineBytes, source + word * 4, 4);
    if (row_bytes % 4) std::memcpy(target + words * kLineBytes, source + words * 4, 2);
  }
}

void Matrix::read_row(Index output, float* target) const {
  for (const Matrix& part : stacked_) {
    if (output < part.outputs_) return part.read_row(output, target);
    output -= part.outputs_;
  }
  if (const auto order = input_order(); !order.empty()) {
    std::vector<float> stored(inputs_);
    narrow_->read_row(data_.get(), output, stored.data());
    for (Index input = 0; input < inputs_; ++input) target[order[input]] = stored[input];
    return;
  }
  if (narrow_) return narrow_->read_row(data_.get(), output, target);
  if (integers_) return integers_->read_row(data_.get(), output, target);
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
  Product product{.input = input,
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
                  .scale = 1,
                  .integers = integers_ ? integers_->parts() : IntegerParts{},
                  .narrow = {}};
  if (narrow_) narrow_->describe(product);
  return product;
}

}  // namespace lorakit
