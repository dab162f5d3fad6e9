// Cuts matrix products into tasks.
#include <algorithm>

#include "pass.h"
#include "products.h"

namespace lorakit {
namespace {

// Tasks shorter than the tallest are made only to occupy every thread.
constexpr Index kFewTaskRows = 48;
constexpr Index kTasksForThread = 8;
// Multiples of every level's tile.
constexpr Index kTaskRowUnit = 12;
constexpr Index kTaskColumnUnit = kWidestTile;
// Costs count multiply-adds. A task aims at kTaskCost, so that the last one of a phase is a short wait.
constexpr double kTaskCost = 16e6;
constexpr double kLeastSharedCost = 1e5;
// Fewer rows are rounded so quickly that each task had better do it for itself than wait for another phase.
constexpr Index kRowsWorthRounding = 4;
// They should stay in the second-level cache until they are multiplied.
constexpr Index kMostWidenedFloats = 1 << 17;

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
    tasks.push_back(columns_of(whole, first * kPanelWidth, end * kPanelWidth));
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
    if (band.integers.rounded) band.integers.rounded += row;
    band.output += row * whole.output_stride;
    band.rows = std::min(height, whole.rows - row);
    split_columns(band, threads, tasks);
  }
}

// How many outputs of an exact narrow product are widened at once.
Index widened_columns(const Product& task) {
  Index columns = kWidestTile;
  while (columns > kPanelWidth && columns * task.depth > kMostWidenedFloats) columns /= 2;
  return columns;
}

Index scratch_floats_of(const Product& task) {
  if (is_exact_narrow(task)) return task.rows * kWidestTile + widened_floats(task);
  const bool rounds_itself = is_integer(task) && !task.integers.rounded;
  return task.rows * kWidestTile + (rounds_itself ? rounded_floats(task) : 0);
}

void add_outliers(const Product& task) {
  const IntegerParts& parts = task.integers;
  const Outlier* outlier =
      std::ranges::lower_bound(parts.outliers, parts.outliers_end, parts.first_output, {}, &Outlier::output);
  for (; outlier < parts.outliers_end && outlier->output < parts.first_output + task.columns; ++outlier) {
    const float* input = task.input + outlier->input;
    float* output = task.output + (outlier->output - parts.first_output);
    for (Index row = 0; row < task.rows; ++row)
      output[row * task.output_stride] += outlier->weight * input[row * task.input_stride];
  }
}

void multiply_integers(const IntegerKernels& kernels, Product task, float* scratch) {
  if (!task.integers.rounded) {
    auto* runs = reinterpret_cast<InputRun*>(scratch + task.rows * kWidestTile);
    for (Index row = 0; row < task.rows; ++row) kernels.round(task, row, runs + row, task.rows);
    task.integers.rounded = runs;
    task.integers.rounded_stride = task.rows;
  }
  kernels.multiply(task, scratch);
  add_outliers(task);
}

void multiply_exactly(const Kernels& kernels, const Product& task, float* scratch) {
  float* widened = scratch + task.rows * kWidestTile;
  const Index step = widened_columns(task);
  for (Index first = 0; first < task.columns; first += step) {
    Product strip = columns_of(task, first, first + step);
    kernels.widen(strip, widened);
    strip.panels = reinterpret_cast<const char*>(widened);
    strip.panel_bytes = task.depth * kLineBytes;
    strip.format = Format::float32;
    kernels.multiply(strip, scratch);
  }
}

}  // namespace

Product columns_of(Product product, Index first, Index end) {
  product.panels += first / kPanelWidth * product.panel_bytes;
  product.output += first;
  product.integers.first_output += first;
  if (product.bias) product.bias += first;
  product.columns = std::min(product.columns, end) - first;
  return product;
}

Index rounded_floats(const Product& product) {
  const Index runs = divide_up(product.depth, product.integers.run_inputs);
  return checked_product(product.rows, runs * Index{sizeof(InputRun) / sizeof(float)});
}

Index widened_floats(const Product& product) {
  return is_exact_narrow(product) ? widened_columns(product) * product.depth : 0;
}

void run_product(const Workspace& workspace, const Product& task, float* scratch) {
  if (is_integer(task)) return multiply_integers(workspace.integers, task, scratch);
  if (is_exact_narrow(task)) return multiply_exactly(workspace.kernels, task, scratch);
  workspace.kernels.multiply(task, scratch);
}

// Rounds an integer product's input once for all of its tasks. The result must be held until those are queued.
std::shared_ptr<Memory> Pass::round_ahead(Product& product) {
  if (!is_integer(product) || product.rows < kRowsWorthRounding) return nullptr;
  const std::shared_ptr<Memory> buffer = workspace_->borrow(rounded_floats(product));
  auto* runs = reinterpret_cast<InputRun*>(buffer->data());
  queue_rows(product.rows, [round = workspace_->integers.round, product, runs](Index row) {
    round(product, row, runs + row, product.rows);
  });
  product.integers.rounded = runs;
  product.integers.rounded_stride = product.rows;
  return buffer;
}

void Pass::queue_products(const std::vector<Product>& products) {
  std::vector<Product> tasks;
  for (const Product& product : products) split(product, workspace_->threads, tasks);
  if (tasks.empty()) return;
  Index scratch_floats = 0;
  for (const Product& task : tasks) scratch_floats = std::max(scratch_floats, scratch_floats_of(task));
  const Index count = std::ssize(tasks);
  auto run = [&workspace = *workspace_, tasks = std::move(tasks)](Index index, float* scratch) {
    run_product(workspace, tasks[index], scratch);
  };
  queue_phase(count, scratch_floats, std::move(run));
}

}  // namespace lorakit
