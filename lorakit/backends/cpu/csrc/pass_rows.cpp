// Operations that combine two activations, or take one apart.
#include <cstring>

#include "pass.h"

namespace lorakit {

void Pass::add(const Rows& rows, const Rows& other, float scale) {
  require_own(rows);
  require_own(other);
  require(other.count == rows.count && other.width == rows.width, "the update does not match the rows");
  queue_rows(rows.count,
             [=, &kernels = workspace_->kernels, sums = rows.data(), added = other.data(), stride = rows.stride,
              width = rows.width](Index row) { kernels.add(sums + row * stride, added + row * stride, scale, width); });
}

void Pass::gate(const Rows& rows, const Rows& gates, Activation activation) {
  require_own(rows);
  require_own(gates);
  require(gates.count == rows.count && gates.width > 0 && rows.width % gates.width == 0,
          "the gates do not match the rows");
  queue_rows(rows.count,
             [=, &kernels = workspace_->kernels, data = rows.data(), stride = rows.stride, gate_data = gates.data(),
              gate_stride = gates.stride, count = gates.width, covered = rows.width / gates.width](Index row) {
               const float* own_gates = gate_data + row * gate_stride;
               float* values = data + row * stride;
               if (covered == 1) return kernels.activate(activation, own_gates, values, values, count);
               for (Index index = 0; index < count; ++index) {
                 float factor;
                 kernels.activate(activation, own_gates + index, nullptr, &factor, 1);
                 kernels.rescale(values + index * covered, factor, 0, covered);
               }
             });
}

Rows Pass::columns(const Rows& input, std::vector<std::pair<Index, Index>> ranges) {
  require_own(input);
  require(!ranges.empty(), "there must be a range of columns");
  Index width = 0;
  for (const auto& [first, count] : ranges) {
    require(first >= 0 && count > 0 && count <= input.width - first, "the columns run past the rows");
    width += count;
  }
  const Rows output = allocate(input.groups, input.count, width);
  queue_rows(input.count, [ranges = std::move(ranges), source = input.data(), source_stride = input.stride,
                           data = output.data(), stride = output.stride](Index row) {
    float* target = data + row * stride;
    for (const auto& [first, count] : ranges) {
      std::memcpy(target, source + row * source_stride + first, count * sizeof(float));
      target += count;
    }
  });
  return output;
}

}  // namespace lorakit
