// One layer's experts at work on one batch.
//
// A *slot* is one row's visit to one expert. Slots are sorted by expert and then by row, so an expert's rows are one
// product, within which an adapter's rows are neighbours. A *job* is a run of one expert's slots.
#pragma once

#include "../pass.h"
#include "experts.h"

namespace lorakit {

// Its methods are the steps of the work, in order. They run inside tasks, so they neither allocate nor throw.
class Mixture {
 public:
  struct Job {
    Index expert;
    Index first_slot;
    Index rows;
  };

  // Checks the rows' adapters against the experts. `results` has a row for each slot.
  Mixture(std::shared_ptr<const Experts> experts, const Rows& input, Index first_site, const Rows& results);

  // What is known before the rows are routed.
  Index most_jobs() const { return std::ssize(jobs_); }
  Index likely_jobs() const;
  Index most_job_rows() const;
  bool is_adapted() const { return !row_groups_.empty(); }
  // A job keeps its rows in `memory`, which holds this much for each of them.
  Index row_floats() const;
  Index scratch_floats() const;

  void route(Index row, const float* logits) { experts_->route(logits, &choices_[row * experts_->active()]); }
  void plan();
  // The tallest come first, so that the last to end is a short wait. Those that the routing left over have no rows.
  const Job& job(Index index) const { return jobs_[index]; }

  void gather(const Job& job, float* memory) const;
  void multiply(const Job& job, Projection projection, Index piece, Index pieces, float* memory, float* scratch) const;
  void adapt(const Job& job, Projection projection, float* memory, float* scratch) const;
  void activate(const Job& job, float* memory, float* scratch) const;
  // Sums a row's experts in the order of their merit, which nothing else in the batch can change.
  void combine(Index row, float* output) const;

 private:
  // Where a job has the rows of one projection.
  struct Places {
    float* input;
    Index input_stride;
    float* prepared;
    float* output;
    Index output_stride;
  };

  void check_adapters();
  Places places(const Job& job, Projection projection, float* memory) const;
  void for_each_part(const Job& job, Projection projection, const Places& places, auto body) const;
  void prepare(const Job& job, Projection projection, const Places& places) const;
  void apply(const Update& update, float weight, const Places& places, Index rows, float* scratch) const;

  std::shared_ptr<const Experts> experts_;
  const Workspace& workspace_;
  std::shared_ptr<const std::vector<Group>> groups_;
  const float* input_;
  Index input_stride_;
  Index rows_;
  Index first_site_;
  float* results_;
  Index results_stride_;
  std::vector<const Group*> row_groups_;  // empty if no adapter of the batch changes these experts
  Index widest_update_ = 0;               // the most ranks, or replaced outputs

  std::vector<Choice> choices_;
  std::vector<Index> slot_of_choice_;
  std::vector<Index> row_of_slot_;
  std::vector<Index> next_slot_;  // of each expert, while the slots are sorted
  std::vector<Job> jobs_;
};

}  // namespace lorakit
