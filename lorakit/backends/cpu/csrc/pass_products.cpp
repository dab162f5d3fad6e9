// Cuts matrix products into tasks.
#include <algorithm>

#include "pass.h"

namespace lorakit {
namespace {

// A tall task fetches and widens each weight for many rows. Shorter ones are made only to occupy every thread.
constexpr Index kMostTaskRows = 264;
constexpr Index kFewTaskRows = 48;
constexpr Index kTasksForThread = 8;
// Multiples of every level's tile.
constexpr Index kTaskRowUnit = 12;
constexpr Index kTaskColumnUnit = kWidestTile;
// Costs count multiply-adds. A task aims at kTaskCost, so that the last one of a phase is a short wait.
constexpr double kTaskCost = 8e6;
constexpr double kLeastSharedCost = 1e5;

// Below four rows or so, fetching the weights takes longer than using them.
double cost_of(const Product& product) {
  return double(std::max<Index>(product.rows, 4)) * product.depth * product.columns;
}

void split_columns(const Product& whole, Index threads, std::vector<Product>& tasks) {
  const Index units = divide_up(whole.columns, kTaskColumnUnit);
  const double cost = cost_of(whole);
  const Index wanted = cost < kLeastSharedCost ? 1 : round_up(Index(cost / kTaskCost) + 1, threads);
  const Index pieces = std::min(units, wanted);
  // Few rows make few tasks, which must be even. Many rows run slowly on what is left of a tile.
  const Index step = whole.rows > 2 * kTaskRowUnit ? kTaskColumnUnit / kPanelWidth : 1;
  const Index steps = divide_up(whole.columns, step * kPanelWidth);
  for (Index piece = 0; piece < pieces; ++piece) {
    const Index first = steps * piece / pieces * step, end = steps * (piece + 1) / pieces * step;
    Product& task = tasks.emplace_back(whole);
    task.panels += first * whole.panel_bytes;
    task.output += first * kPanelWidth;
    if (task.bias) task.bias += first * kPanelWidth;
    task.columns = std::min(whole.columns, end * kPanelWidth) - first * kPanelWidth;
  }
}

void split(const Product& whole, Index threads, std::vector<Product>& tasks) {
  if (whole.rows == 0) return;
  const Index wanted = divide_up(kTasksForThread * threads, divide_up(whole.columns, kTaskColumnUnit));
  const Index bands = std::max(divide_up(whole.rows, kMostTaskRows), std::min(wanted, whole.rows / kFewTaskRows));
  const Index height = round_up(divide_up(whole.rows, bands), kTaskRowUnit);
  for (Index row = 0; row < whole.rows; row += height) {
    Product band = whole;
    band.input += row * whole.input_stride;
    band.output += row * whole.output_stride;
    band.rows = std::min(height, whole.rows - row);
    split_columns(band, threads, tasks);
  }
}

}  // namespace

void Pass::queue_products(const std::vector<Product>& products) {
  std::vector<Product> tasks;
  for (const Product& product : products) split(product, workspace_->threads, tasks);
  if (tasks.empty()) return;
  for (const Product& task : tasks)
    scratch_floats_ = std::max(scratch_floats_, task.rows * (round_up(task.depth, kPanelWidth) + kWidestTile));
  const Index count = std::ssize(tasks);
  phases_.push_back({count, [&kernels = workspace_->kernels, tasks = std::move(tasks)](Index task, float* scratch) {
                       kernels.multiply(tasks[task], scratch);
                     }});
}

}  // namespace lorakit
