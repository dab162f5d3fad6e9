// The Python face of the recurrent layers' weights and state.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "../pass.h"

namespace lorakit {

using SlotsTuple = std::pair<std::optional<Index>, std::vector<std::pair<Index, Index>>>;

inline void use_state(Pass& pass, std::shared_ptr<State> state, const std::vector<SlotsTuple>& tuples) {
  std::vector<StateSlots> spans;
  for (const auto& [read, writes] : tuples) {
    StateSlots& slots = spans.emplace_back(StateSlots{read, {}});
    for (const auto& [rows, slot] : writes) slots.writes.push_back({rows, slot});
  }
  pass.use_state(std::move(state), std::move(spans));
}

inline void bind_recurrent(nanobind::module_& module) {
  namespace nb = nanobind;
  using namespace nb::literals;
  using Floats = std::vector<float>;
  nb::class_<Convolution>(module, "Convolution").def(nb::init<Floats, Floats, Index>(), "weight"_a, "bias"_a, "site"_a);
  nb::class_<Heads>(module, "Heads")
      .def(nb::init<int, int, int, int>(), "count"_a, "key_heads"_a, "key_size"_a, "value_size"_a);
  nb::class_<GatedNorm>(module, "GatedNorm").def(nb::init<Floats, float, Index>(), "weight"_a, "epsilon"_a, "site"_a);
  nb::class_<Recurrence>(module, "Recurrence")
      .def_static("short_convolution", &Recurrence::short_convolution, "convolution"_a)
      .def_static("delta_net", &Recurrence::delta_net, "convolution"_a, "heads"_a, "rates"_a, "step_bias"_a, "norm"_a)
      .def_static("mamba2", &Recurrence::mamba2, "convolution"_a, "heads"_a, "rates"_a, "step_bias"_a, "norm"_a,
                  "skip"_a, "least_step"_a, "most_step"_a);
  nb::class_<State>(module, "State")
      .def(nb::init<Index, Index, Index>(), "layers"_a, "floats"_a, "slots"_a)
      .def("discard", &State::discard);
}

}  // namespace lorakit
