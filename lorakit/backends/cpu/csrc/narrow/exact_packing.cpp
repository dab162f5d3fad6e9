#include <algorithm>
#include <cstring>

#include "../rounded/integer_weights.h"
#include "packing.h"

namespace lorakit {
namespace {

class ExactPacking : public NarrowPacking {
 public:
  using NarrowPacking::NarrowPacking;

  Index panel_bytes() const override { return code_offset(round_up(scheme_.inputs, kGroupInputs)); }

  void pack(const std::vector<NarrowRow>& rows, char* panels) override {
    for_each_output(std::ssize(rows), scheme_.inputs,
                    [&](Index output) { pack_row(rows[output], panels + first_word(output)); });
  }

  void read_row(const char* panels, Index output, float* target) const override {
    const char* words = panels + first_word(output);
    std::vector<std::uint8_t> codes(round_up(scheme_.inputs, kGroupInputs));
    read_codes(scheme_.format, words + code_offset(0), std::ssize(codes) / kGroupInputs, codes.data());
    for (Index group = 0; group < groups_; ++group) {
      float scale;
      std::memcpy(&scale, words + group * kLineBytes, sizeof scale);
      const float zero = is_affine(scheme_.format) ? std::uint8_t(words[zero_offset(groups_, group)]) : 0;
      const Index end = std::min(scheme_.inputs, (group + 1) * scheme_.group_size);
      for (Index input = group * scheme_.group_size; input < end; ++input)
        target[input] = round_weights<std::uint32_t>((values_[codes[input]] - zero) * scale, scheme_.rounded_to);
    }
  }

  void describe(Product& product) const override {
    product.narrow = {.header_bytes = code_offset(0),
                      .group_size = scheme_.group_size,
                      .codebook = values_.data(),
                      .rounded_to = scheme_.rounded_to};
  }

 private:
  Index code_offset(Index input) const {
    const Index zero_lines = is_affine(scheme_.format) ? divide_up(groups_, 4) : 0;
    return (groups_ + zero_lines) * kLineBytes + input / kGroupInputs * group_bytes(scheme_.format);
  }

  void pack_row(NarrowRow row, char* words) const {
    for (Index group = 0; group < groups_; ++group) {
      std::memcpy(words + group * kLineBytes, row.scales + group, sizeof(float));
      if (row.zeros) words[zero_offset(groups_, group)] = char(row.zeros[group]);
    }
    for (Index first = 0; first < scheme_.inputs; first += kLongestRun) {
      const Index count = std::min(kLongestRun, scheme_.inputs - first);
      std::uint8_t codes[kLongestRun] = {};
      read_source_codes(scheme_.format, row.codes, first, count, codes);
      write_codes(scheme_.format, codes, divide_up(count, kGroupInputs), words + code_offset(first));
    }
  }

  const Index groups_ = scheme_.groups();
};

}  // namespace

std::unique_ptr<NarrowPacking> exact_packing(NarrowScheme scheme) {
  return std::make_unique<ExactPacking>(std::move(scheme));
}

}  // namespace lorakit
