#include "integer_weights.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "run_codes.h"

namespace lorakit {
namespace {

// Enough to tell each input's usual weight to within a tenth.
constexpr Index kSampledRows = 256;
constexpr int kMostBalancingBits = 40;
// Larger weights tend to meet larger inputs, and would lose more by shrinking than their neighbours would gain.
constexpr int kLeastShrinkingBits = 3;

// An outlier is so many times the mean size of its run's other weights, which it would leave under 6 of their 12 bits.
constexpr float kOutlierRatio = 32;
// Each costs about as much time as its whole run.
constexpr int kMostOutliersInRun = 4;

// Below this, waking the threads takes longer than the work.
constexpr Index kLeastSharedWeights = 1 << 16;

void read_floats(SourceRow row, Index first, Index count, float* target) {
  if (row.format == Format::float32) {
    std::copy_n(static_cast<const float*>(row.data) + first, count, target);
    return;
  }
  const auto* bits = static_cast<const std::uint16_t*>(row.data) + first;
  for (Index i = 0; i < count; ++i) target[i] = std::bit_cast<float>(std::uint32_t{bits[i]} << 16);
}

// Zeros do not count towards the mean, or every weight of a pruned matrix would be an outlier.
bool has_outlier(const float* weights, Index count, Sizes sizes) {
  const float others = sizes.sum - sizes.peak;
  if (!(sizes.peak * (count - 1) > kOutlierRatio * others)) return false;
  const Index nonzero = count - std::count(weights, weights + count, 0.0f);
  return sizes.peak * (nonzero - 1) > kOutlierRatio * others;
}

// Replaces each outlier by zero, after a call of keep(index). Gives the sizes of what is left.
Sizes remove_outliers(float* weights, Index count, auto keep) {
  Sizes sizes = sizes_of(weights, count);
  for (int removed = 0; removed < kMostOutliersInRun && has_outlier(weights, count, sizes); ++removed) {
    float* outlier = std::find_if(weights, weights + count, [&](float each) { return std::abs(each) == sizes.peak; });
    keep(outlier - weights);
    *outlier = 0;
    sizes = sizes_of(weights, count);
  }
  return sizes;
}

}  // namespace

void for_each_output(Index outputs, Index inputs, const std::function<void(Index output)>& pack) {
  [[maybe_unused]] const bool is_shared = outputs * inputs >= kLeastSharedWeights;
#ifdef _OPENMP
#pragma omp parallel for schedule(dynamic, 4 * kPanelWidth) if (is_shared)
#endif
  for (Index output = 0; output < outputs; ++output) pack(output);
}

// Runs of about one length are more exact than long ones and a stub.
IntegerWeights::IntegerWeights(Format format, Index inputs)
    : format_(format),
      inputs_(inputs),
      run_inputs_(round_up(divide_up(inputs, divide_up(inputs, kLongestRun)), kGroupInputs)),
      input_factors_(round_up(inputs, kGroupInputs)) {}

Index IntegerWeights::run_bytes(Index inputs) const {
  const Index groups = divide_up(inputs, kGroupInputs);
  if (format_ == Format::int8) return kHeaderBytes<Format::int8> + groups * kGroupBytes<Format::int8>;
  return kHeaderBytes<Format::int12> + groups * kGroupBytes<Format::int12>;
}

Index IntegerWeights::panel_bytes() const {
  const Index whole_runs = (inputs_ - 1) / run_inputs_;
  return whole_runs * run_bytes(run_inputs_) + run_bytes(inputs_ - whole_runs * run_inputs_);
}

Index IntegerWeights::first_word(Index output, Index first_input) const {
  const Index panel = output / kPanelWidth * panel_bytes();
  return panel + first_input / run_inputs_ * run_bytes(run_inputs_) + output % kPanelWidth * 4;
}

IntegerParts IntegerWeights::parts() const {
  return {.run_inputs = run_inputs_,
          .input_factors = input_factors_.data(),
          .outliers = outliers_.data(),
          .outliers_end = outliers_.data() + outliers_.size()};
}

// Models pair huge inputs with tiny weights, and the reverse. Sharing a scale with its run, the small side would be
// rounded away. So each input's weights are divided by their usual size, and the input is multiplied by it.
// The factors are powers of two, which round nothing. Most are 1.
void IntegerWeights::balance_inputs(const std::vector<SourceRow>& rows) {
  std::vector<float> weights(inputs_);
  std::vector<float> usual(inputs_);
  const Index stride = divide_up(std::ssize(rows), kSampledRows);
  for (Index row = 0; row < std::ssize(rows); row += stride) {
    read_floats(rows[row], 0, inputs_, weights.data());
    // Each row has the same say, however large it is.
    const float share = 1 / sizes_of(weights.data(), inputs_).sum;
    if (!std::isnormal(share)) continue;
    for (Index input = 0; input < inputs_; ++input) usual[input] += std::abs(weights[input]) * share;
  }
  std::vector<float> sorted = usual;
  std::nth_element(sorted.begin(), sorted.begin() + inputs_ / 2, sorted.end());
  const float median = sorted[inputs_ / 2];
  const float most = kMostBalancingBits;
  for (Index input = 0; input < inputs_; ++input) {
    const float bits = median > 0 ? std::log2(usual[input] / median) : 0;
    const int exponent = int(std::clamp(bits, -most, most));
    const bool is_worth_it = exponent < 0 || exponent >= kLeastShrinkingBits;
    input_factors_[input] = is_worth_it ? std::ldexp(1.0f, exponent) : 1;
  }
}

void IntegerWeights::pack(const std::vector<SourceRow>& rows, char* panels) {
  balance_inputs(rows);
  std::vector<float> reciprocals(inputs_);
  for (Index input = 0; input < inputs_; ++input) reciprocals[input] = 1 / input_factors_[input];
  const Index outputs = std::ssize(rows);
  std::vector<std::vector<Outlier>> found(outputs);
  for_each_output(outputs, inputs_, [&](Index output) {
    for (Index first = 0; first < inputs_; first += run_inputs_) {
      const Index count = std::min(run_inputs_, inputs_ - first);
      const Index groups = divide_up(count, kGroupInputs);
      float weights[kLongestRun];
      read_floats(rows[output], first, count, weights);
      for (Index i = 0; i < count; ++i) weights[i] *= reciprocals[first + i];
      std::fill(weights + count, weights + groups * kGroupInputs, 0.0f);
      const Sizes sizes = remove_outliers(weights, count, [&](Index i) {
        const float weight = weights[i] * input_factors_[first + i];
        found[output].push_back({std::int32_t(output), std::int32_t(first + i), weight});
      });
      encode_run(format_, weights, groups, sizes, panels + first_word(output, first));
    }
  });
  for (const auto& each : found) outliers_.insert(outliers_.end(), each.begin(), each.end());
}

void IntegerWeights::read_row(const char* panels, Index output, float* target) const {
  for (Index first = 0; first < inputs_; first += run_inputs_) {
    const Index count = std::min(run_inputs_, inputs_ - first);
    float weights[kLongestRun];
    decode_run(format_, panels + first_word(output, first), divide_up(count, kGroupInputs), weights);
    for (Index i = 0; i < count; ++i) target[first + i] = weights[i] * input_factors_[first + i];
  }
  for (const Outlier& outlier : std::ranges::equal_range(outliers_, output, {}, &Outlier::output))
    target[outlier.input] = outlier.weight;
}

}  // namespace lorakit
