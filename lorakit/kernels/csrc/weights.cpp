#include "weights.h"

#include <algorithm>
#include <cstring>

namespace lorakit {
namespace {

Index panel_bytes_for(const MatrixSource& source) {
  return divide_up(source.inputs * element_bytes(source.format), 4) * kLineBytes;
}

Index bytes_for(const MatrixSource& source) {
  return checked_product(divide_up(source.outputs, kPanelWidth), panel_bytes_for(source));
}

Lora pack_lora(Arena& arena, const std::vector<LoraSource>& sources) {
  std::vector<MatrixSource> downs;
  for (const LoraSource& source : sources) downs.push_back(source.down);
  Lora lora{Matrix(arena, downs), {}};
  Index first_rank = 0, free_output = 0;
  for (const LoraSource& source : sources) {
    require(source.up.inputs == source.down.outputs, "the two halves of a LoRA pair differ in rank");
    require(source.first_output >= free_output && source.first_output <= INT32_MAX,
            "the modules of a projection must be in order, and must not overlap");
    lora.ups.push_back({Matrix(arena, {source.up}), first_rank, source.first_output, source.scale});
    first_rank += source.up.inputs;
    free_output = source.first_output + source.up.outputs;
  }
  return lora;
}

}  // namespace

Matrix::Matrix(Arena& arena, const std::vector<MatrixSource>& parts, std::vector<float> bias) : bias_(std::move(bias)) {
  require(!parts.empty(), "a matrix needs at least one part");
  inputs_ = parts[0].inputs;
  format_ = parts[0].format;
  panel_bytes_ = panel_bytes_for(parts[0]);
  for (const MatrixSource& part : parts) {
    require(part.outputs > 0 && part.inputs > 0, "a matrix cannot be empty");
    require(part.inputs == inputs_ && part.format == format_, "the parts of a matrix differ in inputs or type");
    outputs_ += part.outputs;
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

// In both formats, packing moves 4-byte words. Padding stays zero, as the arena gave it.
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

Adapter::Adapter(const std::vector<std::pair<Index, std::vector<LoraSource>>>& sites) {
  Index most_bytes = 0;
  for (const auto& [site, sources] : sites) {
    for (const LoraSource& source : sources) most_bytes += bytes_for(source.down) + bytes_for(source.up);
  }
  Arena arena(most_bytes);
  for (const auto& [site, sources] : sites) {
    const auto [entry, added] = sites_.emplace(site, pack_lora(arena, sources));
    require(added, "a site is given twice");
    bytes_ += entry->second.down.bytes();
    for (const LoraUp& up : entry->second.ups) bytes_ += up.matrix.bytes();
  }
}

const Lora* Adapter::find(Index site) const {
  const auto entry = sites_.find(site);
  return entry == sites_.end() ? nullptr : &entry->second;
}

}  // namespace lorakit
