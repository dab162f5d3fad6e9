// Packs a quantised matrix in one of the two forms of layout.h, and reads it back.
#pragma once

#include <memory>

#include "codes.h"

namespace lorakit {

// What a quantised matrix has beside its panels.
class NarrowPacking {
 public:
  explicit NarrowPacking(NarrowScheme scheme) : scheme_(std::move(scheme)), values_(values_of(scheme_)) {}
  virtual ~NarrowPacking() = default;

  const NarrowScheme& scheme() const { return scheme_; }
  virtual Index panel_bytes() const = 0;
  virtual Index bytes() const { return scheme_.order.size() * sizeof(std::int32_t); }

  // `panels` must hold zeros.
  virtual void pack(const std::vector<NarrowRow>& rows, char* panels) = 0;
  // With the inputs in their stored order.
  virtual void read_row(const char* panels, Index output, float* target) const = 0;
  // Tells a product how to read the panels.
  virtual void describe(Product& product) const = 0;

 protected:
  Index first_word(Index output) const { return output / kPanelWidth * panel_bytes() + output % kPanelWidth * 4; }

  const NarrowScheme scheme_;
  const CodeValues values_;
};

// It keeps every scale as it came, and its products are those of float32 weights, bit for bit.
std::unique_ptr<NarrowPacking> exact_packing(NarrowScheme scheme);

// A multiplier serves whole groups of the integer loops, and nothing is rounded to a 16-bit float there.
bool suits_integers(const NarrowScheme& scheme);
std::unique_ptr<NarrowPacking> integer_packing(NarrowScheme scheme);

}  // namespace lorakit
