// From each stored format to int16, in registers. This is all that the integer loops know of a format, so a new one
// needs a `Layout`, a `Widener` and a way to pack it. A scale that changes within a run goes into the int16 values.
#pragma once

#include "shorts.h"

namespace lorakit {
namespace {

// Is made for one group of one vector of outputs, from the place of those outputs in the run's first line.
// `widen` takes their place in a step's first line, and calls use(n, weights) for the step's four pairs.
template <Format format>
struct Widener;

template <>
struct Widener<Format::int12> {
  Widener() = default;
  LORAKIT_INLINE Widener(const NarrowParts&, const char*, Index) {}

  LORAKIT_INLINE void widen(const char* step, auto use) const {
    const Shorts first = load<Shorts>(step);
    use(0, first >> 4);
    Shorts fourth = first << 12 >> 4;
    const Shorts second = load<Shorts>(step + kLineBytes);
    use(1, second >> 4);
    fourth |= (second & 15) << 4;
    const Shorts third = load<Shorts>(step + 2 * kLineBytes);
    use(2, third >> 4);
    use(3, fourth | (third & 15));
  }
};

template <>
struct Widener<Format::int8> {
  Shorts multipliers;

  Widener() = default;
  LORAKIT_INLINE Widener(const NarrowParts&, const char* header, Index group) {
    const Words own = (load<Words>(header + (1 + group / 4) * kLineBytes) >> int(group % 4 * 8)) & 255;
    multipliers = (Shorts)(own | own << 16);
  }

  LORAKIT_INLINE void widen(const char* step, auto use) const {
    LORAKIT_UNROLL
    for (int line = 0; line < 2; ++line) {
      const Shorts bytes = load<Shorts>(step + line * kLineBytes);
      use(line, multiply_byte<0>(bytes, multipliers));
      use(line + 2, multiply_byte<1>(bytes, multipliers));
    }
  }
};

// In the formats that came quantised, it depends on the size of their groups.
template <Format format>
LORAKIT_INLINE Index header_bytes(const NarrowParts& parts) {
  if constexpr (format == Format::int12 || format == Format::int8) return kHeaderBytes<format>;
  return parts.header_bytes;
}

// One run of one panel, as it is stored.
struct StoredRun {
  const char* header;
  Index groups;
};

// Calls use(pair, vector, weights) for a whole group, and before_step(address) once for each of its steps.
template <Format format>
LORAKIT_INLINE void widen_group(const NarrowParts& parts, const char* header, Index group, auto before_step, auto use) {
  Widener<format> wideners[kPanelVectors];
  LORAKIT_UNROLL
  for (int vector = 0; vector < kPanelVectors; ++vector)
    wideners[vector] = {parts, header + vector * sizeof(Shorts), group};
  const char* start = header + header_bytes<format>(parts) + group * kGroupBytes<format>;
#pragma GCC unroll 1
  for (Index step = 0; step < kGroupSteps; ++step) {
    const char* lines = start + step * kStepBytes<format>;
    before_step(lines);
    LORAKIT_UNROLL
    for (int vector = 0; vector < kPanelVectors; ++vector) {
      wideners[vector].widen(lines + vector * sizeof(Shorts), [&](int index, Shorts weights) LORAKIT_INLINE_LAMBDA {
        use(group * kGroupPairs + index * kGroupSteps + step, vector, weights);
      });
    }
  }
}

}  // namespace
}  // namespace lorakit
