// The order of an integer product's work. A few rows widen each weight in registers as it arrives from memory. More
// rows share a slab that is widened once, into the first-level cache.
#pragma once

#include "integer_tile.h"
#include "tiling.h"

namespace lorakit {
namespace {

// As many rows as have their sums for one panel in registers, beside what widening needs.
constexpr int kMostStreamedRows = kLanes == 16 ? 6 : kLanes / 2;
constexpr Index kStreamAheadBytes = 4096;
// Panels that go through the runs together, so that a run's inputs serve them all while they are in the cache.
constexpr Index kStripPanels = 4;

constexpr float kNoBias[kWidestTile] = {};

// Finds the parts of a product by panel and by run.
template <Format format>
struct RunMap {
  const Product& product;
  float* scratch;
  Index runs = parts_of(product.depth, product.integers.run_inputs);
  Index run_bytes = kHeaderBytes<format> + product.integers.run_inputs / kGroupInputs * kGroupBytes<format>;

  const InputRun* inputs(Index run) const { return product.integers.rounded + run * product.integers.rounded_stride; }

  StoredRun stored(Index panel, Index run) const {
    const Index length = product.integers.run_inputs;
    const Index groups = parts_of(smaller(length, product.depth - run * length), kGroupInputs);
    return {product.panels + panel * product.panel_bytes + run * run_bytes, groups};
  }

  // A last panel with fewer than 16 outputs is summed in the scratch, with the others of its tile.
  bool overhangs(Index end_panel) const { return end_panel * kPanelWidth > product.columns; }

  Totals totals(Index panel, Index panels, Index run) const {
    float* target = product.output + panel * kPanelWidth;
    Index stride = product.output_stride;
    if (overhangs(panel + panels)) {
      target = scratch;
      stride = kWidestTile;
    }
    if (run > 0) return {target, stride, target, stride};
    return {product.bias ? product.bias + panel * kPanelWidth : kNoBias, 0, target, stride};
  }

  void write_overhang(Index panel) const {
    const Index first = panel * kPanelWidth;
    for (Index row = 0; row < product.rows; ++row) {
      __builtin_memcpy(product.output + row * product.output_stride + first, scratch + row * kWidestTile,
                       (product.columns - first) * sizeof(float));
    }
  }
};

template <int Rows, Format format>
__attribute__((noinline)) void multiply_streamed(const RunMap<format>& map) {
  const Index panels = panels_for(map.product.columns);
  for (Index panel = 0; panel < panels; ++panel) {
    for (Index run = 0; run < map.runs; ++run) {
      const StoredRun stored = map.stored(panel, run);
      IntegerTile<Rows, 1> tile;
      tile.template accumulate<format>(map.inputs(run), stored, kStreamAheadBytes);
      tile.add_to(map.totals(panel, 1, run), map.inputs(run), reinterpret_cast<const float*>(stored.header));
    }
  }
  if (map.overhangs(panels)) map.write_overhang(panels - 1);
}

template <Format format, int Rows = kMostStreamedRows>
void stream(const RunMap<format>& map) {
  if (map.product.rows == Rows) return multiply_streamed<Rows>(map);
  if constexpr (Rows > 1) stream<format, Rows - 1>(map);
}

template <Format format, int Panels>
LORAKIT_INLINE void widen_slab(const RunMap<format>& map, Index first_panel, Index run, WideSlab<Panels>& slab) {
  for (Index panel = 0; panel < Panels; ++panel) {
    const StoredRun stored = map.stored(first_panel + panel, run);
    slab.pairs = stored.groups * kGroupPairs;
    __builtin_memcpy(slab.scales + panel * kPanelWidth, stored.header, kLineBytes);
    widen_run<format>(
        stored, [](const char*) {},
        [&](Index pair, int vector, Shorts weights) { slab.weights[pair][panel * kPanelVectors + vector] = weights; });
  }
}

template <int Rows, int Panels>
__attribute__((noinline)) void slab_tile(const InputRun* inputs, const WideSlab<Panels>& slab, const Totals& totals,
                                         Index row, const Fetcher<Panels>& fetcher, Index turn) {
  IntegerTile<Rows, Panels> tile;
  tile.accumulate(inputs + row, slab, {fetcher.next + turn, fetcher.panel_bytes, fetcher.pace});
  tile.add_to(totals.from_row(row), inputs + row, slab.scales);
}

// Each tile asks for its share of the slab at `next`, so that memory stays busy for all of them.
template <Format format, int Panels>
void multiply_slab(const RunMap<format>& map, const RowSplit& split, Index panel, Index run, const char* next) {
  WideSlab<Panels> slab;
  widen_slab(map, panel, run, slab);
  const Totals totals = map.totals(panel, Panels, run);
  const Index fetches = slab.pairs / kPairsForFetch;
  const Index pace = smaller(kLineBytes, parts_of(map.run_bytes, split.tiles * fetches));
  const Fetcher<Panels> fetcher{next, map.product.panel_bytes, pace};
  for_each_tile<Panels>(split, [&]<int Rows>(Index tile, Index row) {
    slab_tile<Rows>(map.inputs(run), slab, totals, row, fetcher, tile * fetches * pace);
  });
}

template <Format format, int Panels>
void multiply_strip(const RunMap<format>& map, const RowSplit& split, Index first, Index end) {
  for (Index run = 0; run < map.runs; ++run) {
    const StoredRun after = run + 1 < map.runs ? map.stored(first, run + 1) : map.stored(end, 0);
    for (Index panel = first; panel < end; panel += Panels) {
      const StoredRun next = panel + Panels < end ? map.stored(panel + Panels, run) : after;
      multiply_slab<format, Panels>(map, split, panel, run, next.header);
    }
  }
  if (map.overhangs(end)) map.write_overhang(end - Panels);
}

template <Format format>
void multiply_integers_as(const Product& product, float* scratch) {
  const RunMap<format> map{product, scratch};
  if (product.rows <= kMostStreamedRows) return stream(map);
  const RowSplit split(product.rows);
  for_each_width(split, panels_for(product.columns), [&]<int Panels>(Index first, Index end) {
    for (; first < end; first += kStripPanels)
      multiply_strip<format, Panels>(map, split, first, smaller(end, first + kStripPanels));
  });
}

void multiply_integers(const Product& product, float* scratch) {
  if (product.format == Format::int8) return multiply_integers_as<Format::int8>(product, scratch);
  multiply_integers_as<Format::int12>(product, scratch);
}

}  // namespace
}  // namespace lorakit
