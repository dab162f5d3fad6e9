// Projections and embeddings with every row's adapters. The base and all LoRA downs are one phase, and
// the ups another. Replaced rows, blends and gains add phases only where a row of the batch has them.
#include <algorithm>

#include "pass.h"

namespace lorakit {
namespace {

constexpr const char* kMismatch = "an adapter does not match the matrix at its site";

// How many rows the matrix has for this update, which may add some.
Index extent(const Matrix& matrix, const Update& update) {
  return update.replacement ? std::max<Index>(matrix.outputs(), update.replacement->indices.back() + Index{1})
                            : matrix.outputs();
}

void check_update(const Update& update, const Matrix& matrix, Index width) {
  require(std::ssize(update.gain) <= width, kMismatch);
  if (update.replacement) require(update.replacement->rows.inputs() == matrix.inputs(), kMismatch);
  if (update.lora)
    require(update.lora->ups.back().first_output + update.lora->ups.back().matrix.outputs() <= width, kMismatch);
}

// Fills `output` from the rows that begin at `first_row`.
Product product_of(const Matrix& weights, const Rows& input, Index first_row, const Rows& output) {
  return weights.product(input.data() + first_row * input.stride, input.stride, output.count, output.data(),
                         output.stride);
}

// A row of a table: the base's, or an adapter's.
struct Lookup {
  const Matrix* table;
  Index row;
};

Lookup look_up(const Replacement& replacement, Lookup otherwise) {
  const auto& indices = replacement.indices;
  const auto found = std::lower_bound(indices.begin(), indices.end(), otherwise.row);
  return found != indices.end() && *found == otherwise.row ? Lookup{&replacement.rows, found - indices.begin()}
                                                           : otherwise;
}

}  // namespace

Rows Pass::linear(const Rows& input, std::shared_ptr<const Matrix> matrix, Index site) {
  require_own(input);
  require(input.width == matrix->inputs(), "the rows do not match the matrix");
  const std::vector<GroupUpdate> uses = updates_at(input, site);
  Index width = matrix->outputs();
  for (const GroupUpdate& use : uses) {
    const auto& lora = use.update->lora;
    check_update(*use.update, *matrix, extent(*matrix, *use.update));
    require(!lora || lora->down.inputs() == input.width, kMismatch);
    require(!lora || lora->down.outputs() == lora->rank(), "the two halves of a LoRA pair differ in rank");
    width = std::max(width, extent(*matrix, *use.update));
  }
  const Rows output = allocate(input.groups, input.count, width);
  std::vector<Product> products;
  std::vector<std::shared_ptr<Memory>> prepared;  // inputs, which must be held until their products are queued
  Index first_output = 0;
  for (const Matrix& part : matrix->parts()) {
    const Rows ordered = reorder(input, part.input_order());
    Product& product = products.emplace_back(product_of(part, ordered, 0, output));
    product.output += first_output;
    first_output += part.outputs();
    prepared.push_back(ordered.buffer);
    prepared.push_back(round_ahead(product));
  }
  const auto project = [&](const GroupUpdate& use, const Matrix& weights) {
    const Rows result = allocate(nullptr, use.rows, weights.outputs());
    products.push_back(product_of(weights, input, use.first_row, result));
    return result;
  };
  std::vector<Rows> ranks, replaced;
  for (const GroupUpdate& use : uses) {
    ranks.push_back(use.update->lora ? project(use, use.update->lora->down) : Rows{});
    replaced.push_back(use.update->replacement ? project(use, use.update->replacement->rows) : Rows{});
  }
  kept_.push_back(std::move(matrix));
  queue_products(products);
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (replaced[index].buffer) queue_replacement(uses[index], replaced[index], output);
  }
  queue_ups(uses, ranks, output);
  queue_gains(uses, output);
  return output;
}

Rows Pass::reorder(const Rows& input, std::span<const std::int32_t> order) {
  if (order.empty()) return input;
  const Rows output = allocate(nullptr, input.count, input.width);
  queue_rows(input.count, [order, source = input.data(), source_stride = input.stride, target = output.data(),
                           stride = output.stride](Index row) {
    for (Index i = 0; i < std::ssize(order); ++i) target[row * stride + i] = source[row * source_stride + order[i]];
  });
  return output;
}

Rows Pass::embed(std::shared_ptr<const Matrix> table, std::vector<std::int32_t> token_ids, Index site) {
  require(token_ids.size() == tokens_.size(), "there must be one token for each row");
  const auto gather = [this](std::vector<Lookup> lookups, const Rows& target) {
    for (const auto& [source, row] : lookups)
      require(row >= 0 && row < source->outputs(), "a token is outside the table");
    queue_rows(target.count, [lookups = std::move(lookups), data = target.data(), stride = target.stride](Index row) {
      lookups[row].table->read_row(lookups[row].row, data + row * stride);
    });
  };
  const Rows output = allocate(groups_, std::ssize(tokens_), table->inputs());
  const std::vector<GroupUpdate> uses = updates_at(output, site);
  std::vector<Lookup> lookups;
  for (Index id : token_ids) lookups.push_back({table.get(), id});
  std::vector<Rows> ranks;
  for (const GroupUpdate& use : uses) {
    const auto& [replacement, lora, gain, shift, norm] = *use.update;
    check_update(*use.update, *table, output.width);
    require(!lora || lora->down.inputs() == lora->rank(), "the two halves of a LoRA pair differ in rank");
    std::vector<Lookup> downs;
    for (Index row = use.first_row; row < use.first_row + use.rows; ++row) {
      if (replacement) lookups[row] = look_up(*replacement, {table.get(), token_ids[row]});
      if (lora) downs.push_back({&lora->down, token_ids[row]});
    }
    ranks.push_back(lora ? allocate(nullptr, use.rows, lora->rank()) : Rows{});
    if (lora) gather(std::move(downs), ranks.back());
  }
  kept_.push_back(table);
  gather(std::move(lookups), output);
  queue_ups(uses, ranks, output);
  queue_gains(uses, output);
  return output;
}

void Pass::queue_replacement(const GroupUpdate& use, const Rows& values, const Rows& output) {
  queue_rows(use.rows, [&replacement = *use.update->replacement, source = values.data(), source_stride = values.stride,
                        target = output.data() + use.first_row * output.stride, stride = output.stride](Index row) {
    replacement.scatter(source + row * source_stride, target + row * stride);
  });
}

// The terms of a blend add to the same outputs, so each gets a phase of its own.
void Pass::queue_ups(const std::vector<GroupUpdate>& uses, const std::vector<Rows>& ranks, const Rows& output) {
  std::vector<std::vector<Product>> rounds;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    const GroupUpdate& use = uses[index];
    if (!use.update->lora) continue;
    rounds.resize(std::max(std::ssize(rounds), use.order + 1));
    const Rows& own = ranks[index];
    float* target = output.data() + use.first_row * output.stride;
    for (const LoraUp& up : use.update->lora->ups)
      rounds[use.order].push_back(up.product(own.data(), own.stride, use.rows, target, output.stride, use.weight));
  }
  for (const auto& products : rounds) queue_products(products);
}

void Pass::queue_gains(const std::vector<GroupUpdate>& uses, const Rows& output) {
  std::vector<const Update*> updates;
  for (const GroupUpdate& use : uses) {
    if (use.update->gain.empty()) continue;
    updates.resize(output.count);
    std::fill_n(updates.begin() + use.first_row, use.rows, use.update);
  }
  if (updates.empty()) return;
  queue_rows(output.count, [updates = std::move(updates), data = output.data(), stride = output.stride](Index row) {
    if (updates[row]) updates[row]->apply_gain(data + row * stride);
  });
}

}  // namespace lorakit
