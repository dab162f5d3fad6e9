// What the recurrent layers remember of each sequence.
#pragma once

#include <optional>
#include <vector>

#include "../memory.h"
#include "arguments.h"

namespace lorakit {

// Where a span's state comes from, and where it goes.
struct StateSlots {
  std::optional<Index> read;  // none at the start of a sequence, where the state is zero
  std::vector<StateWrite> writes;
};

struct RecurrentSpan {
  Index first_row;
  Index rows;
  StateSlots slots;
};

// Laid out as [slot][layer][floats], so that only the slots in use become resident.
class State {
 public:
  State(Index layers, Index floats, Index slots)
      : layers(layers), floats(floats), slots(slots), memory_(checked_bytes(), Pages::huge) {}

  // The part of a layer's state that begins `offset` floats into it.
  StatePart part(const StateSlots& span, Index layer, Index offset) const {
    const Index layer_floats = round_up(floats, kPanelWidth);
    const Index slot_floats = layers * layer_floats;
    float* first = reinterpret_cast<float*>(memory_.data()) + layer * layer_floats + offset;
    const float* read = span.read ? first + *span.read * slot_floats : nullptr;
    return {first, slot_floats, read, span.writes.data(), span.writes.data() + span.writes.size()};
  }

  void discard() { memory_.discard(); }

  const Index layers, floats, slots;

 private:
  Index checked_bytes() const {
    require(layers > 0 && floats >= 0 && slots > 0, "a state needs layers and slots");
    const Index layer_bytes = round_up(checked_product(floats, sizeof(float)), kLineBytes);
    return checked_product(checked_product(layers, slots), layer_bytes);
  }

  Memory memory_;
};

}  // namespace lorakit
