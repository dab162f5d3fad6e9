#include "balancing.h"

#include <algorithm>
#include <cmath>

#include "../rounded/run_codes.h"

namespace lorakit {
namespace {

constexpr float kMostBits = 40;

// Of one group's scale in the sum of its row's scales, so that each row has the same say.
struct Shares {
  float mean = 0;
  float largest = 0;
};

std::vector<Shares> shares_of(const std::vector<NarrowRow>& rows, Index groups) {
  std::vector<Shares> shares(groups);
  for (const NarrowRow& row : rows) {
    const float reciprocal = 1 / sizes_of(row.scales, groups).sum;
    if (!std::isnormal(reciprocal)) continue;
    for (Index group = 0; group < groups; ++group) {
      const float share = std::abs(row.scales[group]) * reciprocal;
      shares[group].mean += share / rows.size();
      shares[group].largest = std::max(shares[group].largest, share);
    }
  }
  return shares;
}

float median_of(std::vector<Shares> shares, float Shares::* kind) {
  const auto middle = shares.begin() + std::ssize(shares) / 2;
  std::ranges::nth_element(shares, middle, {}, kind);
  return (*middle).*kind;
}

float factor_of(Shares own, Shares usual) {
  if (usual.mean == 0) return 1;
  float size = own.mean / usual.mean;
  // A group counts as small only if it is so in every row, or the others would be rounded away where it is not.
  if (size < 1) size = std::min(own.largest / usual.largest, 1.0f);
  return std::ldexp(1.0f, int(std::clamp(std::log2(size), -kMostBits, kMostBits)));
}

}  // namespace

std::vector<float> balancing_factors(const NarrowScheme& scheme, const std::vector<NarrowRow>& rows) {
  const std::vector<Shares> shares = shares_of(rows, scheme.groups());
  const Shares usual{median_of(shares, &Shares::mean), median_of(shares, &Shares::largest)};
  std::vector<float> factors(round_up(scheme.inputs, kGroupInputs));
  for (Index input = 0; input < scheme.inputs; ++input)
    factors[input] = factor_of(shares[input / scheme.group_size], usual);
  return factors;
}

}  // namespace lorakit
