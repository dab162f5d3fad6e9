#include "mixture.h"

#include <algorithm>
#include <utility>

#include "../products.h"

namespace lorakit {

Mixture::Mixture(std::shared_ptr<const Experts> experts, const Rows& input, Index first_site, const Rows& results)
    : experts_(std::move(experts)),
      workspace_(*input.workspace),
      groups_(input.groups),
      input_(input.data()),
      input_stride_(input.stride),
      rows_(input.count),
      first_site_(first_site),
      results_(results.data()),
      results_stride_(results.stride),
      choices_(results.count),
      slot_of_choice_(results.count),
      row_of_slot_(results.count),
      next_slot_(experts_->count()),
      jobs_(std::min(results.count, experts_->count() + results.count / kMostTaskRows)) {
  check_adapters();
}

// Against every expert, since it is not yet known which will be taken.
void Mixture::check_adapters() {
  bool is_adapted = false;
  for (const Group& group : *groups_) {
    for (const Term& term : group.terms) {
      for (const UpdateShape& shape : term.adapter->shapes(first_site_, kProjections * experts_->count())) {
        const auto projection = Projection((shape.site - first_site_) % kProjections);
        require(shape.fits(experts_->inputs(projection), experts_->outputs(projection)),
                "an adapter does not match the expert at its site");
        widest_update_ = std::max(widest_update_, shape.widest);
        is_adapted = true;
      }
    }
  }
  if (!is_adapted) return;
  for (const Group& group : *groups_) row_groups_.insert(row_groups_.end(), group.rows, &group);
}

Index Mixture::likely_jobs() const {
  const Index slots = std::ssize(choices_);
  return std::max(std::min(slots, experts_->count()), slots / kMostTaskRows);
}

Index Mixture::most_job_rows() const { return std::min(rows_, kMostTaskRows); }

Index Mixture::row_floats() const {
  Index floats = padded_stride(experts_->outputs(kGateUp));
  for (Projection projection : {kGateUp, kDown})
    floats += padded_stride(experts_->inputs(projection)) + experts_->needs(projection).prepared_floats;
  return floats;
}

Index Mixture::scratch_floats() const {
  const Index widened = std::max(experts_->needs(kGateUp).widened_floats, experts_->needs(kDown).widened_floats);
  const Index for_products = most_job_rows() * (kWidestTile + padded_stride(widest_update_)) + widened;
  return std::max(for_products, experts_->outputs(kGateUp));
}

// A counting sort.
void Mixture::plan() {
  for (const Choice& choice : choices_) ++next_slot_[choice.expert];
  auto job = jobs_.begin();
  for (Index expert = 0, slot = 0; expert < experts_->count(); ++expert) {
    Index rows = std::exchange(next_slot_[expert], slot);
    for (Index bands = divide_up(rows, kMostTaskRows); bands > 0; --bands) {
      const Index height = rows / bands;
      *job++ = {expert, slot, height};
      slot += height;
      rows -= height;
    }
  }
  for (Index choice = 0; choice < std::ssize(choices_); ++choice) {
    const Index slot = next_slot_[choices_[choice].expert]++;
    slot_of_choice_[choice] = slot;
    row_of_slot_[slot] = choice / experts_->active();
  }
  std::ranges::sort(jobs_.begin(), job, std::greater(), &Job::rows);
}

Mixture::Places Mixture::places(const Job& job, Projection projection, float* memory) const {
  const auto take = [&](Index floats) { return std::exchange(memory, memory + job.rows * floats); };
  const auto with_output = [&](Projection of, float* output, Index output_stride) {
    const Index stride = padded_stride(experts_->inputs(of));
    return Places{take(stride), stride, take(experts_->needs(of).prepared_floats), output, output_stride};
  };
  const Index inner_stride = padded_stride(experts_->outputs(kGateUp));
  const Places gate_up = with_output(kGateUp, take(inner_stride), inner_stride);
  if (projection == kGateUp) return gate_up;
  return with_output(kDown, results_ + job.first_slot * results_stride_, results_stride_);
}

// Calls body(part, product, reordered, rounded). The last two are where the product reads its prepared inputs, or null.
void Mixture::for_each_part(const Job& job, Projection projection, const Places& places, auto body) const {
  float* unused = places.prepared;
  float* output = places.output;
  for (const Matrix& part : experts_->matrix(job.expert, projection).parts()) {
    Product product = part.product(places.input, places.input_stride, job.rows, output, places.output_stride);
    output += part.outputs();
    float* reordered = nullptr;
    InputRun* rounded = nullptr;
    if (!part.input_order().empty()) {
      reordered = std::exchange(unused, unused + job.rows * places.input_stride);
      product.input = reordered;
    }
    if (is_integer(product)) {
      rounded = reinterpret_cast<InputRun*>(std::exchange(unused, unused + rounded_floats(product)));
      product.integers.rounded = rounded;
      product.integers.rounded_stride = job.rows;
    }
    body(part, product, reordered, rounded);
  }
}

// Each matrix balances its inputs in its own way, so a row is rounded once for each of its experts.
void Mixture::prepare(const Job& job, Projection projection, const Places& places) const {
  const auto prepare_part = [&](const Matrix& part, const Product& product, float* reordered, InputRun* rounded) {
    const auto order = part.input_order();
    for (Index row = 0; row < job.rows; ++row) {
      const Index start = row * places.input_stride;
      for (Index i = 0; i < std::ssize(order); ++i) reordered[start + i] = places.input[start + order[i]];
      if (rounded) workspace_.integers.round(product, row, rounded + row, job.rows);
    }
  };
  for_each_part(job, projection, places, prepare_part);
}

void Mixture::gather(const Job& job, float* memory) const {
  const Places own = places(job, kGateUp, memory);
  for (Index row = 0; row < job.rows; ++row) {
    const float* source = input_ + row_of_slot_[job.first_slot + row] * input_stride_;
    std::copy_n(source, experts_->inputs(kGateUp), own.input + row * own.input_stride);
  }
  prepare(job, kGateUp, own);
}

void Mixture::multiply(const Job& job, Projection projection, Index piece, Index pieces, float* memory,
                       float* scratch) const {
  const auto multiply_part = [&](const Matrix&, const Product& product, float*, InputRun*) {
    const Index tiles = divide_up(product.columns, kWidestTile);
    const Index first = tiles * piece / pieces, end = tiles * (piece + 1) / pieces;
    if (first < end) run_product(workspace_, columns_of(product, first * kWidestTile, end * kWidestTile), scratch);
  };
  for_each_part(job, projection, places(job, projection, memory), multiply_part);
}

void Mixture::adapt(const Job& job, Projection projection, float* memory, float* scratch) const {
  if (!is_adapted()) return;
  const Index site = first_site_ + kProjections * job.expert + projection;
  const auto group_of = [&](Index row) { return row_groups_[row_of_slot_[job.first_slot + row]]; };
  Places own = places(job, projection, memory);
  for (Index first = 0, end = 0; first < job.rows; first = end) {
    while (end < job.rows && group_of(end) == group_of(first)) ++end;
    for (const auto& [adapter, weight] : group_of(first)->terms) {
      if (const Update* update = adapter->find(site)) apply(*update, weight, own, end - first, scratch);
    }
    own.input += (end - first) * own.input_stride;
    own.output += (end - first) * own.output_stride;
  }
}

void Mixture::apply(const Update& update, float weight, const Places& places, Index rows, float* scratch) const {
  float* projected = scratch + rows * kWidestTile;
  const Index stride = padded_stride(widest_update_);
  const auto project = [&](const Matrix& matrix) {
    run_product(workspace_, matrix.product(places.input, places.input_stride, rows, projected, stride), scratch);
  };
  if (update.replacement) {
    project(update.replacement->rows);
    for (Index row = 0; row < rows; ++row)
      update.replacement->scatter(projected + row * stride, places.output + row * places.output_stride);
  }
  if (update.lora) {
    project(update.lora->down);
    for (const LoraUp& up : update.lora->ups)
      run_product(workspace_, up.product(projected, stride, rows, places.output, places.output_stride, weight),
                  scratch);
  }
  if (update.gain.empty()) return;
  for (Index row = 0; row < rows; ++row) update.apply_gain(places.output + row * places.output_stride);
}

void Mixture::activate(const Job& job, float* memory, float* scratch) const {
  const Places gate_up = places(job, kGateUp, memory);
  const Places down = places(job, kDown, memory);
  for (Index row = 0; row < job.rows; ++row) {
    const float* gates_and_ups = gate_up.output + row * gate_up.output_stride;
    experts_->activate(workspace_.kernels, gates_and_ups, down.input + row * down.input_stride, scratch);
  }
  prepare(job, kDown, down);
}

void Mixture::combine(Index row, float* output) const {
  const Index width = experts_->outputs(kDown);
  std::fill_n(output, width, 0.0f);
  for (Index choice = row * experts_->active(); choice < (row + 1) * experts_->active(); ++choice) {
    const float* result = results_ + slot_of_choice_[choice] * results_stride_;
    workspace_.kernels.add(output, result, choices_[choice].weight, width);
  }
}

}  // namespace lorakit
