// The order of an integer product's work. A few rows widen each weight in registers as it arrives from memory. More
// rows share a slab that is widened once, into the first-level cache.
#pragma once

#include "integer_tile.h"
#include "tiling.h"

namespace lorakit {
namespace {

// Up to here, widening in registers keeps pace with memory.
constexpr int kMostStreamedRows = kLanes == 4 ? 2 : 4;
constexpr Index kStreamAheadBytes = 768;
// A core keeps more lines on their way from memory if it reads at several places side by side.
// On Zen 3, which has only AVX2, four were 5% faster than eight.
constexpr Index kMostStreams = kLanes == 8 ? 4 : 8;
// Panels that go through the runs together, so that a run's inputs serve them all while they are in the cache.
constexpr Index kStripPanels = kWidestTile / kPanelWidth;

constexpr float kNoBias[kWidestTile] = {};

// Finds the parts of a product by panel and by run.
template <Format format>
struct RunMap {
  const Product& product;
  float* scratch;
  Index runs = parts_of(product.depth, product.integers.run_inputs);
  Index run_bytes =
      header_bytes<format>(product.narrow) + product.integers.run_inputs / kGroupInputs * kGroupBytes<format>;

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

// One run of the panels first, first + spacing, and so on. They take turns, a group at a time.
template <int Rows, Format format>
__attribute__((noinline)) void stream_run(const RunMap<format>& map, Index first, Index spacing, Index run) {
  const Index streams = parts_of(panels_for(map.product.columns) - first, spacing);
  const Index apart = spacing * map.product.panel_bytes;
  const StoredRun stored = map.stored(first, run);
  const InputRun* inputs = map.inputs(run);
  const NarrowParts parts = map.product.narrow;
  // The steps ask for the lines that are so far ahead of them, and these are the rest.
  for (Index stream = 0; stream < streams; ++stream) {
    for (Index line = 0; line < header_bytes<format>(parts); line += kLineBytes)
      __builtin_prefetch(stored.header + stream * apart + line + kStreamAheadBytes, 0, kStreamLocality<format>);
  }
  IntegerTile<Rows, 1> waiting[kMostStreams];
  for (Index group = 0; group < stored.groups; ++group) {
#pragma GCC unroll 1
    for (Index stream = 0; stream < streams; ++stream) {
      // Hides that the inputs are the same for each stream, or GCC would copy them all to the stack.
      asm volatile("" : "+r"(inputs));
      IntegerTile<Rows, 1> tile;
      tile.copy_from(waiting[stream]);
      tile.template accumulate<format>(inputs, parts, stored.header + stream * apart, group, kStreamAheadBytes);
      waiting[stream].copy_from(tile);
    }
  }
#pragma GCC unroll 1
  for (Index stream = 0; stream < streams; ++stream) {
    const auto* scales = reinterpret_cast<const float*>(stored.header + stream * apart);
    waiting[stream].add_to(map.totals(first + stream * spacing, 1, run), inputs, scales);
  }
}

// Each stream goes through neighbouring panels, and so through one stretch of memory.
template <int Rows, Format format>
void multiply_streamed(const RunMap<format>& map) {
  const Index panels = panels_for(map.product.columns);
  const Index spacing = parts_of(panels, kMostStreams);
  for (Index first = 0; first < spacing; ++first) {
    for (Index run = 0; run < map.runs; ++run) stream_run<Rows>(map, first, spacing, run);
  }
  if (map.overhangs(panels)) map.write_overhang(panels - 1);
}

template <Format format, int Panels>
LORAKIT_INLINE void widen_slab(const RunMap<format>& map, Index first_panel, Index run, WideSlab<Panels>& slab,
                               Fetcher<Panels>& fetcher) {
  const NarrowParts parts = map.product.narrow;
#pragma GCC unroll 1
  for (Index panel = 0; panel < Panels; ++panel) {
    const StoredRun stored = map.stored(first_panel + panel, run);
    slab.pairs = stored.groups * kGroupPairs;
    __builtin_memcpy(slab.scales + panel * kPanelWidth, stored.header, kLineBytes);
    const auto fetch = [&](const char*) { fetcher.advance(); };
    const auto keep = [&](Index pair, int vector, Shorts weights) {
      slab.weights[pair][panel * kPanelVectors + vector] = weights;
    };
    for (Index group = 0; group < stored.groups; ++group) widen_group<format>(parts, stored.header, group, fetch, keep);
  }
}

template <int Rows, int Panels>
__attribute__((noinline)) void slab_tile(const InputRun* inputs, const WideSlab<Panels>& slab, const Totals& totals,
                                         Index row, Fetcher<Panels>& fetcher) {
  const Totals own = totals.from_row(row);
  own.fetch<Rows, Panels>();
  IntegerTile<Rows, Panels> tile;
  fetcher.next = tile.accumulate(inputs + row, slab, fetcher).next;
  tile.add_to(own, inputs + row, slab.scales);
}

// Calls body<Rows>() for the count, which is from Least to Most.
template <int Least, int Most>
LORAKIT_INLINE void with_rows(Index count, auto body) {
  if (count == Most) return body.template operator()<Most>();
  if constexpr (Most > Least) with_rows<Least, Most - 1>(count, body);
}

// The widening and each tile ask for their share of the slab at `next`, so that memory stays busy throughout.
template <Format format, int Panels>
void multiply_slab(const RunMap<format>& map, const RowSplit& split, Index panel, Index run, const char* next) {
  const Index groups = map.stored(panel, run).groups;
  const Index fetches = groups * (Panels * kGroupSteps + split.tiles * kGroupPairs / kPairsForFetch);
  Fetcher<Panels> fetcher{next, map.product.panel_bytes, smaller(kLineBytes, parts_of(map.run_bytes, fetches))};
  WideSlab<Panels> slab;
  widen_slab(map, panel, run, slab, fetcher);
  const Totals totals = map.totals(panel, Panels, run);
  constexpr int kLeastRows = smaller(kMostStreamedRows + 1, (kTileRows + 1) / 2);
  for (Index tile = 0, row = 0; tile < split.tiles; row += split.rows_of(tile++)) {
    with_rows<kLeastRows, kTileRows>(split.rows_of(tile),
                                     [&]<int Rows>() { slab_tile<Rows>(map.inputs(run), slab, totals, row, fetcher); });
  }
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

// With the widest slabs, and then with narrower ones for the panels that are left.
template <Format format, int Panels = kTilePanels[kTileRows]>
void multiply_strips(const RunMap<format>& map, const RowSplit& split, Index first) {
  const Index panels = panels_for(map.product.columns);
  const Index end = panels - (panels - first) % Panels;
  for (; first < end; first += kStripPanels)
    multiply_strip<format, Panels>(map, split, first, smaller(end, first + kStripPanels));
  if constexpr (Panels > 1) multiply_strips<format, Panels / 2>(map, split, end);
}

template <Format format>
void multiply_integers_as(const Product& product, float* scratch) {
  const RunMap<format> map{product, scratch};
  if (product.rows <= kMostStreamedRows)
    return with_rows<1, kMostStreamedRows>(product.rows, [&]<int Rows>() { multiply_streamed<Rows>(map); });
  multiply_strips<format>(map, RowSplit(product.rows), 0);
}

void multiply_integers(const Product& product, float* scratch) {
  if (product.format == Format::codebook) return multiply_integers_as<Format::codebook>(product, scratch);
  if (product.format == Format::affine4) return multiply_integers_as<Format::affine4>(product, scratch);
  if (product.format == Format::affine8) return multiply_integers_as<Format::affine8>(product, scratch);
  if (product.format == Format::float8) return multiply_integers_as<Format::float8>(product, scratch);
  if (product.format == Format::int8) return multiply_integers_as<Format::int8>(product, scratch);
  multiply_integers_as<Format::int12>(product, scratch);
}

}  // namespace
}  // namespace lorakit
