// The codes are kept as they came. Each scale becomes an int16 multiplier times the scale of its run.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

#include "../rounded/integer_weights.h"
#include "balancing.h"
#include "packing.h"

namespace lorakit {
namespace {

constexpr double kLargestShort = 32767;
constexpr double kMultiplierOne = 32768;
// The level, the multiplier and their product are rounded, which moves a weight by 2 at most, and so a run's norm
// by 32.
constexpr double kWeightNorm = kLargestWeightNorm - 64;
// Keeps a run's scale a normal float32, which has all its bits.
constexpr double kLeastScale = 0x1p-126;

// One huge weight takes its group's scale with it, which leaves the other codes there at zero, and the other groups of
// its run with few bits. So a group is kept apart if it has few weights, and so many times the norm of the others.
constexpr double kOutlierRatio = 16;
constexpr Index kMostOutliersInRun = 4;

// The inputs of a run that share a multiplier.
struct Segment {
  Index first;  // in its run
  Index count;
  int zero;
  double scale;
  double squares;  // of its weights
};

Index segment_inputs_of(const NarrowScheme& scheme) {
  return scheme.groups() == 1 ? kLongestRun : std::gcd(scheme.group_size, kLongestRun);
}

// As for int12, runs are of about one length. They end where segments do.
Index run_inputs_of(const NarrowScheme& scheme) {
  const Index even = divide_up(scheme.inputs, divide_up(scheme.inputs, kLongestRun));
  return round_up(even, scheme.groups() == 1 ? kGroupInputs : segment_inputs_of(scheme));
}

// The level of a code whose value is 1.
double unit_of(const NarrowScheme& scheme) {
  if (scheme.format == Format::affine4) return 1 << kAffine4Shift;
  if (scheme.format == Format::affine8) return 1 << kAffine8Shift;
  if (scheme.format == Format::float8) return 1 << kFloat8Shift;
  const float largest = std::abs(std::ranges::max(scheme.codebook, {}, [](float value) { return std::abs(value); }));
  return largest > 0 ? kLargestShort / largest : 1;
}

class IntegerPacking : public NarrowPacking {
 public:
  explicit IntegerPacking(NarrowScheme scheme) : NarrowPacking(std::move(scheme)) {
    for (int code = 0; code < std::ssize(levels_); ++code) levels_[code] = float(values_[code] * unit_);
    if (scheme_.format == Format::codebook) table_ = table_of([&](int code) { return std::lround(levels_[code]); });
  }

  Index panel_bytes() const override {
    const Index groups = divide_up(scheme_.inputs, kGroupInputs);
    return divide_up(scheme_.inputs, run_inputs_) * header_bytes_ + groups * group_bytes(scheme_.format);
  }

  Index bytes() const override {
    return NarrowPacking::bytes() + input_factors_.size() * sizeof(float) + outliers_.size() * sizeof(Outlier);
  }

  void pack(const std::vector<NarrowRow>& rows, char* panels) override {
    input_factors_ = balancing_factors(scheme_, rows);
    std::vector<std::vector<Outlier>> found(rows.size());
    for_each_output(std::ssize(rows), scheme_.inputs, [&](Index output) {
      char* words = panels + first_word(output);
      for (Index first = 0; first < scheme_.inputs; first += run_inputs_, words += run_bytes_) {
        pack_run(rows[output], first, words, [&](Index input, float weight) {
          found[output].push_back({std::int32_t(output), std::int32_t(input), weight});
        });
      }
    });
    for (const auto& each : found) outliers_.insert(outliers_.end(), each.begin(), each.end());
  }

  void read_row(const char* panels, Index output, float* target) const override {
    const char* words = panels + first_word(output);
    for (Index first = 0; first < scheme_.inputs; first += run_inputs_, words += run_bytes_)
      read_run(words, first, target + first);
    for (const Outlier& outlier : std::ranges::equal_range(outliers_, output, {}, &Outlier::output))
      target[outlier.input] = outlier.weight;
  }

  void describe(Product& product) const override {
    product.integers = {.run_inputs = run_inputs_,
                        .input_factors = input_factors_.data(),
                        .outliers = outliers_.data(),
                        .outliers_end = outliers_.data() + outliers_.size()};
    product.narrow = {.header_bytes = header_bytes_,
                      .segment_shift = std::countr_zero(std::size_t(segment_inputs_ / kGroupInputs)),
                      .levels = &table_};
  }

 private:
  // From an output's first word of the run. A zero point's level follows its multiplier.
  Index multiplier_offset(Index segment) const {
    const Index slot = is_affine(scheme_.format) ? 2 * segment : segment;
    return (1 + slot / 2) * kLineBytes + slot % 2 * sizeof(std::int16_t);
  }

  // Eight chains side by side, which a compiler may not make of one.
  float squared_levels(const std::uint8_t* codes, Index count, float zero) const {
    float sums[8] = {};
    const auto square = [&](Index i) { return (levels_[codes[i]] - zero) * (levels_[codes[i]] - zero); };
    Index first = 0;
    for (; first + 8 <= count; first += 8) {
      for (Index chain = 0; chain < 8; ++chain) sums[chain] += square(first + chain);
    }
    for (; first < count; ++first) sums[0] += square(first);
    return std::accumulate(std::begin(sums), std::end(sums), 0.0f);
  }

  // Its scale is for levels, and for inputs that are multiplied by their factors.
  Segment measure(NarrowRow row, Index run_start, Index first, Index count, std::uint8_t* codes) const {
    const Index group = (run_start + first) / scheme_.group_size;
    const int zero = row.zeros ? int(levels_[row.zeros[group]]) : 0;
    double scale = row.scales[group] / (unit_ * input_factors_[run_start + first]);
    // Under a scale for a whole tensor, most codes are small, and their levels would lose bits.
    if (scheme_.format == Format::float8) scale /= 1 << raise_float8(codes + first, count);
    const double squares = squared_levels(codes + first, count, zero) * scale * scale;
    return {first, count, zero, squares == 0 ? 0 : scale, squares};
  }

  // Calls keep(index, weight) for each weight that it takes out of the run.
  void remove_outliers(std::span<Segment> segments, const std::uint8_t* codes, auto keep) const {
    Segment& largest = *std::ranges::max_element(segments, {}, &Segment::squares);
    double others = 0;
    for (const Segment& segment : segments) others += &segment == &largest ? 0 : segment.squares;
    if (!(others > 0 && largest.squares > kOutlierRatio * kOutlierRatio * others)) return;
    const auto level = [&](std::uint8_t code) { return levels_[code] - largest.zero; };
    if (std::count_if(codes + largest.first, codes + largest.first + largest.count, level) > kMostOutliersInRun) return;
    for (Index i = largest.first; i < largest.first + largest.count; ++i) {
      if (level(codes[i]) != 0) keep(i, level(codes[i]) * largest.scale);
    }
    largest.scale = 0;
    largest.squares = 0;
  }

  void write_header(std::span<const Segment> segments, char* words) const {
    double squares = 0;
    double least = kLeastScale;
    for (const Segment& segment : segments) {
      squares += segment.squares;
      least = std::max(least, std::abs(segment.scale) * kMultiplierOne / kLargestShort);
    }
    const float scale = std::isfinite(squares) ? float(std::max(least, std::sqrt(squares) / kWeightNorm)) : NAN;
    std::memcpy(words, &scale, sizeof scale);
    if (std::isnan(scale)) return;
    for (Index index = 0; index < std::ssize(segments); ++index) {
      const std::int16_t slots[] = {std::int16_t(std::lrint(segments[index].scale / scale * kMultiplierOne)),
                                    std::int16_t(segments[index].zero)};
      std::memcpy(words + multiplier_offset(index), slots, sizeof slots[0]);
      if (is_affine(scheme_.format)) std::memcpy(words + multiplier_offset(index), slots, sizeof slots);
    }
  }

  void pack_run(NarrowRow row, Index run_start, char* words, auto keep_outlier) const {
    const Index count = std::min(run_inputs_, scheme_.inputs - run_start);
    std::uint8_t codes[kLongestRun] = {};
    read_source_codes(scheme_.format, row.codes, run_start, count, codes);
    Segment segments[kLongestRun / kGroupInputs];
    Segment* end = segments;
    for (Index first = 0; first < count; first += segment_inputs_)
      *end++ = measure(row, run_start, first, std::min(segment_inputs_, count - first), codes);
    remove_outliers({segments, end}, codes, [&](Index index, double weight) {
      keep_outlier(run_start + index, float(weight * input_factors_[run_start + index]));
    });
    write_header({segments, end}, words);
    write_codes(scheme_.format, codes, divide_up(count, kGroupInputs), words + header_bytes_);
  }

  void read_run(const char* words, Index run_start, float* target) const {
    const Index count = std::min(run_inputs_, scheme_.inputs - run_start);
    std::uint8_t codes[kLongestRun];
    read_codes(scheme_.format, words + header_bytes_, divide_up(count, kGroupInputs), codes);
    float run_scale;
    std::memcpy(&run_scale, words, sizeof run_scale);
    for (Index first = 0; first < count; first += segment_inputs_) {
      std::int16_t slots[2] = {};
      std::memcpy(slots, words + multiplier_offset(first / segment_inputs_), is_affine(scheme_.format) ? 4 : 2);
      const auto [multiplier, zero] = slots;
      const float scale = float(multiplier / kMultiplierOne * run_scale * input_factors_[run_start + first]);
      const Index end = std::min(count, first + segment_inputs_);
      for (Index i = first; i < end; ++i) target[i] = (levels_[codes[i]] - zero) * scale;
    }
  }

  const Index segment_inputs_ = segment_inputs_of(scheme_);
  const Index run_inputs_ = run_inputs_of(scheme_);
  const Index header_bytes_ = round_up(multiplier_offset((run_inputs_ - 1) / segment_inputs_) + 1, kLineBytes);
  const Index run_bytes_ = header_bytes_ + run_inputs_ / kGroupInputs * group_bytes(scheme_.format);
  const double unit_ = unit_of(scheme_);
  CodeValues levels_;  // before they are rounded
  LevelTable table_{};
  std::vector<float> input_factors_;
  std::vector<Outlier> outliers_;
};

}  // namespace

bool suits_integers(const NarrowScheme& scheme) {
  return scheme.rounded_to == HalfType::none && (scheme.groups() == 1 || scheme.group_size % kGroupInputs == 0);
}

std::unique_ptr<NarrowPacking> integer_packing(NarrowScheme scheme) {
  return std::make_unique<IntegerPacking>(std::move(scheme));
}

}  // namespace lorakit
