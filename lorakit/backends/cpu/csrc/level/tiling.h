// Covers a product with tiles.
#pragma once

#include "tile.h"

namespace lorakit {
namespace {

// Rows are split evenly, since a short tile is slow.
struct RowSplit {
  Index tiles;
  Index height;
  Index taller;  // how many tiles have a row more

  explicit RowSplit(Index rows) : tiles(parts_of(rows, kTileRows)), height(rows / tiles), taller(rows % tiles) {}

  Index rows_of(Index tile) const { return height + (tile < taller); }
};

template <int Panels, int Rows = kTileRows>
LORAKIT_INLINE void visit_tile(Index rows, Index tile, Index row, auto& body) {
  if constexpr (Panels <= kTilePanels[Rows]) {
    if (rows == Rows) return body.template operator()<Rows>(tile, row);
  }
  if constexpr (Rows > 1) visit_tile<Panels, Rows - 1>(rows, tile, row, body);
}

// Calls body<Rows>(tile, first row) for each tile of a strip.
template <int Panels>
LORAKIT_INLINE void for_each_tile(const RowSplit& split, auto body) {
  for (Index tile = 0, row = 0; tile < split.tiles; row += split.rows_of(tile++)) {
    visit_tile<Panels>(split.rows_of(tile), tile, row, body);
  }
}

// A strip is as many panels as a tile spans. Calls body<Panels>(first panel, end) for the strips of each width.
template <int Panels = kTilePanels[1]>
void for_each_width(const RowSplit& split, Index panels, auto body, Index first = 0) {
  const Index end = Panels <= kTilePanels[split.rows_of(0)] ? panels - (panels - first) % Panels : first;
  if (end > first) body.template operator()<Panels>(first, end);
  if constexpr (Panels > 1) for_each_width<Panels / 2>(split, panels, body, end);
}

// Calls body<Rows, Panels>(first row, first panel). Rows are the inner loop, so a panel is fetched once.
void cover(Index rows, Index panels, auto body) {
  const RowSplit split(rows);
  for_each_width(split, panels, [&]<int Panels>(Index panel, Index end) {
    for (; panel < end; panel += Panels) {
      for_each_tile<Panels>(split,
                            [&]<int Rows>(Index, Index row) { body.template operator()<Rows, Panels>(row, panel); });
    }
  });
}

}  // namespace
}  // namespace lorakit
