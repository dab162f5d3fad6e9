// The recurrent operation of a pass. Each task takes a whole span, in the order of its tokens, so no bit
// depends on where a prompt is cut, on the batch or on the number of threads.
#include <algorithm>
#include <cmath>
#include <unordered_map>

#include "../pass.h"

namespace lorakit {
namespace {

// Few enough for a window of inputs and its weights to stay in the first-level cache.
constexpr Index kTaskChannels = 256;
constexpr float kLengthEpsilon = 1e-6f;

float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }
float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

ScanStep step_of(const Recurrence& layer, const float* row, Index head) {
  const float unlimited = softplus(row[layer.layout.steps + head] + layer.step_bias[head]);
  const float step = std::min(std::max(unlimited, layer.least_step), layer.most_step);
  const bool is_delta = layer.kind == Recurrence::Kind::delta_net;
  return {std::exp(-layer.rates[head] * step), is_delta ? sigmoid(row[layer.layout.strengths + head]) : step};
}

// For each row, what its adapter adds to the convolution's bias, or null.
std::vector<const float*> bias_shifts(const Rows& rows, const Convolution& convolution) {
  std::vector<const float*> shifts(rows.count);
  for (const GroupUpdate& use : updates_at(rows, convolution.site)) {
    require(use.update->shift.size() == convolution.bias.size(), "an adapter does not match the convolution");
    std::fill_n(shifts.begin() + use.first_row, use.rows, use.update->shift.data());
  }
  return shifts;
}

// Tasks of different spans run side by side, so a slot that one span writes must be its own.
void check_slots(const std::vector<RecurrentSpan>& spans, const State& state) {
  std::unordered_map<Index, const RecurrentSpan*> writers;
  for (const RecurrentSpan& span : spans) {
    Index earliest = 1;
    for (const auto& [rows, slot] : span.slots.writes) {
      require(rows >= earliest && rows <= span.rows, "a state must be written within its span, in order");
      require(slot >= 0 && slot < state.slots, "a slot is outside the state");
      require(writers.emplace(slot, &span).first->second == &span, "two spans write the same slot");
      earliest = rows;
    }
  }
  for (const RecurrentSpan& span : spans) {
    const std::optional<Index> slot = span.slots.read;
    if (!slot) continue;
    require(*slot >= 0 && *slot < state.slots, "a slot is outside the state");
    require(!writers.contains(*slot) || writers[*slot] == &span, "a span reads a slot that another writes");
  }
}

}  // namespace

void Pass::use_state(std::shared_ptr<State> state, std::vector<StateSlots> slots) {
  require(state && !state_, "a pass takes one state");
  require(slots.size() == spans_.size(), "each span needs its slots of the state");
  std::vector<RecurrentSpan> spans;
  Index first_row = 0;
  for (std::size_t index = 0; index < slots.size(); ++index) {
    spans.push_back({first_row, spans_[index].rows, std::move(slots[index])});
    first_row += spans_[index].rows;
  }
  check_slots(spans, *state);
  std::ranges::stable_sort(spans, std::greater(), &RecurrentSpan::rows);
  state_ = std::move(state);
  recurrent_spans_ = std::move(spans);
}

Rows Pass::recur(const Rows& input, Index layer, std::shared_ptr<const Recurrence> recurrence) {
  require_own(input);
  require(state_ && layer >= 0 && layer < state_->layers, "the layer is outside the state");
  require(recurrence->state_floats() <= state_->floats, "the layer needs a larger state");
  require(input.count == std::ssize(tokens_), "a recurrence needs every row of the pass");
  require(input.width == recurrence->layout.width, "the rows do not match the recurrence");
  kept_.push_back(recurrence);

  const Rows convolved = queue_convolution(input, layer, *recurrence);
  if (recurrence->kind == Recurrence::Kind::short_convolution) return convolved;
  if (recurrence->kind == Recurrence::Kind::delta_net) queue_unit_lengths(convolved, *recurrence);
  const Rows output = queue_scan(input, convolved, layer, *recurrence);
  queue_gated_norm(output, input, *recurrence);
  return output;
}

Rows Pass::queue_convolution(const Rows& input, Index layer, const Recurrence& recurrence) {
  const Convolution& convolution = recurrence.convolution;
  const Index parts = divide_up(convolution.channels(), kTaskChannels);
  const Rows output = allocate(input.groups, input.count, convolution.channels());
  auto run = [=, this, &recurrence, &convolution, shifts = bias_shifts(input, convolution),
              source = Columns<const float>{input.data(), input.stride},
              target = Columns<float>{output.data(), output.stride}](Index task, float* scratch) {
    const auto& [first_row, rows, slots] = recurrent_spans_[task / parts];
    const Index first = task % parts * kTaskChannels;
    const float* row = source.data + first_row * source.stride + first;
    const bool is_gated = recurrence.kind == Recurrence::Kind::short_convolution;
    const ConvolutionTask work = {
        .rows = rows,
        .channels = std::min(kTaskChannels, convolution.channels() - first),
        .taps = convolution.taps(),
        .weight = {convolution.weight.data() + first, convolution.channels()},
        .bias = convolution.bias.data() + first,
        .shift = shifts[first_row] ? shifts[first_row] + first : nullptr,
        .input = {row + recurrence.layout.convolved, source.stride},
        .input_gate = is_gated ? row : nullptr,
        .output_gate = is_gated ? row + recurrence.layout.gate : nullptr,
        .output = {target.data + first_row * target.stride + first, target.stride},
        .state = state_->part(slots, layer, recurrence.matrix_floats() + first * (convolution.taps() - 1))};
    workspace_->kernels.recurrent.convolve(work, scratch);
  };
  queue_phase(std::ssize(spans_) * parts, convolution.taps() * kTaskChannels, std::move(run));
  return output;
}

// An RMS norm whose weights are 1 / sqrt(size) gives a length of 1. Queries are scaled by as much again.
void Pass::queue_unit_lengths(const Rows& convolved, const Recurrence& recurrence) {
  const Index size = recurrence.heads.key_size;
  queue_rows(convolved.count, [size, &recurrence, &kernels = workspace_->kernels, data = convolved.data(),
                               stride = convolved.stride, key_weight = std::vector<float>(size, 1 / std::sqrt(size)),
                               query_weight = std::vector<float>(size, 1.0f / size)](Index row) {
    for (Index head = 0; head < recurrence.heads.key_heads; ++head) {
      float* query = data + row * stride + recurrence.layout.queries + head * size;
      float* key = data + row * stride + recurrence.layout.keys + head * size;
      kernels.normalize(query, query_weight.data(), kLengthEpsilon / size, query, size);
      kernels.normalize(key, key_weight.data(), kLengthEpsilon / size, key, size);
    }
  });
}

Rows Pass::queue_scan(const Rows& input, const Rows& convolved, Index layer, const Recurrence& recurrence) {
  const Heads& heads = recurrence.heads;
  const Index strip_floats = heads.key_size * kWidestStrip;
  const Index step_floats = recurrent_spans_.front().rows * Index(sizeof(ScanStep) / sizeof(float));
  const Rows output = allocate(input.groups, input.count, heads.value_width());
  auto run = [=, this, &recurrence, &heads, projected = Columns<const float>{input.data(), input.stride},
              source = Columns<const float>{convolved.data(), convolved.stride},
              target = Columns<float>{output.data(), output.stride}](Index task, float* scratch) {
    const auto& [first_row, rows, slots] = recurrent_spans_[task / heads.count];
    const Index head = task % heads.count;
    auto* steps = reinterpret_cast<ScanStep*>(scratch + strip_floats);
    for (Index row = 0; row < rows; ++row)
      steps[row] = step_of(recurrence, projected.data + (first_row + row) * projected.stride, head);

    const float* row = source.data + first_row * source.stride;
    const Index first_key = head / (heads.count / heads.key_heads) * heads.key_size;
    const Index first_value = head * heads.value_size;
    const ScanTask work = {.rows = rows,
                           .key_size = heads.key_size,
                           .value_size = heads.value_size,
                           .queries = row + recurrence.layout.queries + first_key,
                           .keys = row + recurrence.layout.keys + first_key,
                           .values = row + recurrence.layout.values + first_value,
                           .input_stride = source.stride,
                           .steps = steps,
                           .is_delta = recurrence.kind == Recurrence::Kind::delta_net,
                           .skip = recurrence.skip[head],
                           .output = {target.data + first_row * target.stride + first_value, target.stride},
                           .state = state_->part(slots, layer, first_value * heads.key_size)};
    workspace_->kernels.recurrent.scan(work, scratch);
  };
  queue_phase(std::ssize(spans_) * heads.count, strip_floats + step_floats, std::move(run));
  return output;
}

void Pass::queue_gated_norm(const Rows& output, const Rows& input, const Recurrence& recurrence) {
  const GatedNorm& norm = recurrence.norm;
  queue_rows(output.count, [&recurrence, &norm, &kernels = workspace_->kernels,
                            weights = norm_weights(output, norm.weight, norm.site), width = output.width,
                            gates = Columns<const float>{input.data() + recurrence.layout.gate, input.stride},
                            target = Columns<float>{output.data(), output.stride}](Index row) {
    float* values = target.data + row * target.stride;
    const float* gate = gates.data + row * gates.stride;
    if (recurrence.kind == Recurrence::Kind::delta_net) {
      const Index size = recurrence.heads.value_size;
      for (Index first = 0; first < width; first += size)
        kernels.normalize(values + first, weights[row], norm.epsilon, values + first, size);
      kernels.activate(Activation::silu, gate, values, values, width);
    } else {
      kernels.activate(Activation::silu, gate, values, values, width);
      const Index size = width / recurrence.heads.key_heads;
      for (Index first = 0; first < width; first += size)
        kernels.normalize(values + first, weights[row] + first, norm.epsilon, values + first, size);
    }
  });
}

}  // namespace lorakit
