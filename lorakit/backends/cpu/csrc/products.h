// What a task needs in order to compute a matrix product, or some columns of one.
#pragma once

#include "workspace.h"

namespace lorakit {

// A tall task fetches and widens each weight for many rows. Beyond this, its inputs leave the cache.
constexpr Index kMostTaskRows = 264;

// An odd number of lines between rows keeps them out of each other's cache sets.
constexpr Index padded_stride(Index width) { return (divide_up(width, kPanelWidth) | 1) * kPanelWidth; }

// `first` is where a panel begins, and `end` may lie beyond the product.
Product columns_of(Product product, Index first, Index end);

// What the inputs of an integer product take once they are rounded.
Index rounded_floats(const Product& product);
// What the weights of an exact narrow product take while they are wide, or else 0.
Index widened_floats(const Product& product);

// `scratch` holds kWidestTile floats for each row, and then the widened floats, or the rounded ones if the product
// does not bring them.
void run_product(const Workspace& workspace, const Product& task, float* scratch);

}  // namespace lorakit
