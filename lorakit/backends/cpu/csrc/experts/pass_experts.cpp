// Queues a mixture of experts. Its routing depends on the data, so a phase has a task for every job that there could
// be, and a planning phase before it fills those in.
#include "mixture.h"

namespace lorakit {
namespace {

using Job = Mixture::Job;

// With so many jobs a thread takes whole ones, whose rows then stay in its cache from one product to the next.
constexpr Index kWholeJobsForThread = 8;
// A lone row's jobs are all alike, so fewer will do if each thread gets the same number.
constexpr Index kEqualJobsForThread = 4;
// With fewer, each step is a phase, and the products are cut into this many pieces.
constexpr Index kPiecesForThread = 16;

bool takes_whole_jobs(Index jobs, Index rows, Index threads) {
  const bool is_even = rows == 1 && jobs % threads == 0;
  return jobs >= threads * (is_even ? kEqualJobsForThread : kWholeJobsForThread);
}

}  // namespace

Rows Pass::experts(const Rows& input, const Rows& logits, std::shared_ptr<const Experts> experts, Index first_site,
                   const std::optional<Rows>& shared, const std::optional<Rows>& shared_gate) {
  const auto require_width = [&](const Rows& rows, Index width, const char* message) {
    require_own(rows);
    require(rows.count == input.count && rows.width == width, message);
  };
  require_width(input, experts->inputs(kGateUp), "the rows do not match the experts");
  require_width(logits, experts->count(), "there must be a logit for each row and expert");
  if (shared) require_width(*shared, input.width, "the shared expert does not match the rows");
  if (shared_gate) require_width(*shared_gate, 1, "the shared expert's gate must have one value for each row");
  require(shared || !shared_gate, "a gate needs a shared expert");
  require(first_site >= 0 && first_site <= INT32_MAX, "the first site is out of range");

  const Rows output = allocate(input.groups, input.count, input.width);
  if (input.count == 0) return output;
  const Rows results = allocate(nullptr, checked_product(input.count, experts->active()), input.width);
  const auto mixture = std::make_shared<Mixture>(std::move(experts), input, first_site, results);
  kept_.push_back(mixture);
  Mixture* work = mixture.get();

  queue_rows(input.count, [work, data = logits.data(), stride = logits.stride](Index row) {
    work->route(row, data + row * stride);
  });
  queue_phase(1, 0, [work](Index, float*) { work->plan(); });
  if (takes_whole_jobs(work->likely_jobs(), input.count, workspace_->threads)) {
    queue_whole_jobs(*work);
  } else {
    queue_shared_jobs(*work, results.count);
  }
  queue_rows(input.count,
             [work, add = workspace_->kernels.add, target = output.data(), stride = output.stride, width = output.width,
              added = shared ? shared->data() : nullptr, gates = shared_gate ? shared_gate->data() : nullptr,
              gate_stride = shared_gate ? shared_gate->stride : 0](Index row) {
               work->combine(row, target + row * stride);
               if (!added) return;
               add(target + row * stride, added + row * stride, gates ? sigmoid(gates[row * gate_stride]) : 1, width);
             });
  return output;
}

void Pass::queue_whole_jobs(const Mixture& work) {
  const Index job_floats = checked_product(work.most_job_rows(), work.row_floats());
  queue_phase(work.most_jobs(), job_floats + work.scratch_floats(), [&work, job_floats](Index task, float* memory) {
    const Job& job = work.job(task);
    if (job.rows == 0) return;
    float* scratch = memory + job_floats;
    work.gather(job, memory);
    work.multiply(job, kGateUp, 0, 1, memory, scratch);
    work.adapt(job, kGateUp, memory, scratch);
    work.activate(job, memory, scratch);
    work.multiply(job, kDown, 0, 1, memory, scratch);
    work.adapt(job, kDown, memory, scratch);
  });
}

void Pass::queue_shared_jobs(const Mixture& work, Index slots) {
  const Index row_floats = work.row_floats();
  const std::shared_ptr<Memory> buffer = workspace_->borrow(checked_product(slots, row_floats));
  auto* rows = reinterpret_cast<float*>(buffer->data());
  // Calls step(job, piece, memory, scratch) for each piece of each job.
  const auto queue_step = [&](Index pieces, auto step) {
    queue_phase(work.most_jobs() * pieces, work.scratch_floats(), [=, &work](Index task, float* scratch) {
      const Job& job = work.job(task / pieces);
      if (job.rows > 0) step(job, task % pieces, rows + job.first_slot * row_floats, scratch);
    });
  };
  const auto queue_projection = [&](Projection projection) {
    const Index pieces = divide_up(kPiecesForThread * workspace_->threads, work.likely_jobs());
    queue_step(pieces, [=, &work](const Job& job, Index piece, float* memory, float* scratch) {
      work.multiply(job, projection, piece, pieces, memory, scratch);
    });
  };

  queue_step(1, [&work](const Job& job, Index, float* memory, float*) { work.gather(job, memory); });
  queue_projection(kGateUp);
  queue_step(1, [&work](const Job& job, Index, float* memory, float* scratch) {
    work.adapt(job, kGateUp, memory, scratch);
    work.activate(job, memory, scratch);
  });
  queue_projection(kDown);
  if (!work.is_adapted()) return;
  queue_step(
      1, [&work](const Job& job, Index, float* memory, float* scratch) { work.adapt(job, kDown, memory, scratch); });
}

}  // namespace lorakit
