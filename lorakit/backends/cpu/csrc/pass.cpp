#include "pass.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "products.h"

namespace lorakit {
namespace {

// Enough work to be worth claiming. A prompt goes by whole blocks, so that threads seldom share a cache line.
constexpr Index kLeastRowwiseRows = 4;
constexpr Index kMostRowwiseRows = kBlockTokens;

void add_rows(std::vector<Group>& groups, Index rows, const std::vector<Term>& terms) {
  if (!groups.empty() && groups.back().terms == terms) {
    groups.back().rows += rows;
  } else {
    groups.push_back({groups.empty() ? 0 : groups.back().first_row + groups.back().rows, rows, terms});
  }
}

void check_blocks(const Span& span, const std::vector<std::int32_t>& blocks, const Cache& cache) {
  const Index room = std::ssize(blocks) * kBlockTokens;
  require(span.rows <= room && span.first_position <= room - span.rows, "a span runs past its blocks");
  for (Index block : blocks) require(block >= 0 && block < cache.blocks, "a block is outside the cache");
}

// Kernels begin at a whole run of blocks, and mask what lies before the window. So that they need no test for a
// block that is gone, the span's present one stands in for it.
void stand_in_for_forgotten_blocks(Span& span) {
  auto& blocks = span.window_blocks;
  const Index present = span.first_position / kBlockTokens;
  span.forgotten_blocks = 0;
  require(present < std::ssize(blocks), "a span runs past its blocks");
  for (Index index = 0; index < present; ++index) {
    if (blocks[index] != kNoBlock) continue;
    blocks[index] = blocks[present];
    span.forgotten_blocks = index + 1;
  }
}

void check_span(const Span& span) {
  require(span.rows > 0 && span.first_position >= 0, "a span needs rows, at a position of zero or more");
  require(span.rotary.empty() || std::ssize(span.rotary) == checked_product(span.rows, kRotaryAxes),
          "the rotary positions do not match the rows");
  for (const Term& term : span.terms) require(term.adapter != nullptr, "a term needs an adapter");
  if (const auto& image = span.image) {
    require(image->cache && 0 <= image->first && image->first < image->end &&
                image->end <= image->cache->blocks * kBlockTokens,
            "a view runs past its image");
  }
}

}  // namespace

std::vector<const float*> norm_weights(const Rows& rows, const std::vector<float>& weight, Index site) {
  std::vector<const float*> weights(rows.count, weight.data());
  for (const GroupUpdate& use : updates_at(rows, site)) {
    if (use.update->norm.empty() && !use.update->shift.empty()) continue;  // it has saved only the bias
    require(use.update->norm.size() == weight.size(), "an adapter does not match the norm at its site");
    std::fill_n(weights.begin() + use.first_row, use.rows, use.update->norm.data());
  }
  return weights;
}

std::vector<GroupUpdate> updates_at(const Rows& rows, Index site) {
  std::vector<GroupUpdate> uses;
  for (const Group& group : *rows.groups) {
    Index order = 0;
    for (const auto& [adapter, weight] : group.terms) {
      if (const Update* update = adapter->find(site))
        uses.push_back({group.first_row, group.rows, update, weight, order++});
    }
  }
  return uses;
}

Pass::Pass(std::shared_ptr<Workspace> workspace, std::shared_ptr<Cache> cache, std::vector<Span> spans,
           std::shared_ptr<Cache> window_cache)
    : workspace_(std::move(workspace)),
      cache_(std::move(cache)),
      window_cache_(std::move(window_cache)),
      spans_(std::move(spans)) {
  require(!spans_.empty(), "a pass needs at least one span");
  auto groups = std::make_shared<std::vector<Group>>();
  for (Span& span : spans_) {
    check_span(span);
    if (cache_) check_blocks(span, span.blocks, *cache_);
    if (window_cache_) {
      stand_in_for_forgotten_blocks(span);
      check_blocks(span, span.window_blocks, *window_cache_);
    }
    add_rows(*groups, span.rows, span.terms);
    for (Index row = 0; row < span.rows; ++row) tokens_.push_back({span.first_position + row, &span});
  }
  groups_ = std::move(groups);
}

Rows Pass::allocate(std::shared_ptr<const std::vector<Group>> groups, Index count, Index width) {
  const Index stride = kExactAllocations ? width : padded_stride(width);
  if (groups && groups != groups_) kept_.push_back(groups);
  return {workspace_, workspace_->borrow(checked_product(count, stride)), std::move(groups), count, width, stride};
}

void Pass::require_own(const Rows& rows) const {
  require(rows.workspace == workspace_, "these rows belong to another workspace");
}

// Earlier phases may be running already, so they keep their scratch when a later one needs more.
void Pass::queue_phase(Index tasks, Index scratch_floats, std::function<void(Index, float*)> run) {
  if (scratch_floats > scratch_floats_) {
    const Index threads = workspace_->threads;
    const auto memory = workspace_->scratch(checked_product(round_up(scratch_floats, kPanelWidth), threads));
    kept_.push_back(memory);
    scratch_ = reinterpret_cast<float*>(memory->data());
    scratch_floats_ = memory->bytes() / threads / kLineBytes * kPanelWidth;
  }
  phases_.push({tasks, std::move(run), scratch_, scratch_floats_});
}

void Pass::queue_rows(Index rows, std::function<void(Index)> run) {
  const Index share = std::clamp(divide_up(rows, workspace_->threads), kLeastRowwiseRows, kMostRowwiseRows);
  queue_phase(divide_up(rows, share), 0, [rows, share, run = std::move(run)](Index task, float*) {
    const Index end = std::min(rows, (task + 1) * share);
    for (Index row = task * share; row < end; ++row) run(row);
  });
}

Rows Pass::add_norm(const Rows& hidden, const std::optional<Rows>& update, float scale,
                    std::shared_ptr<const Norm> norm, Index site) {
  require_own(hidden);
  require(std::ssize(norm->weight) == hidden.width, "the norm does not match the rows");
  require(norm->bias.empty() || norm->bias.size() == norm->weight.size(), "the norm does not match its bias");
  const std::vector<GroupUpdate> uses = updates_at(hidden, site);
  for (const GroupUpdate& use : uses)
    require(std::ssize(use.update->gain) <= hidden.width, "an adapter does not match the norm at its site");
  if (update) {
    require_own(*update);
    require(update->count == hidden.count && update->width == hidden.width, "the update does not match the rows");
  }
  const Rows output = allocate(hidden.groups, hidden.count, hidden.width);
  queue_rows(
      hidden.count, [&kernels = workspace_->kernels, norm, scale, weights = norm_weights(hidden, norm->weight, site),
                     sums = hidden.data(), target = output.data(), added = update ? update->data() : nullptr,
                     width = hidden.width, stride = hidden.stride](Index row) {
        const Index start = row * stride;
        if (added) kernels.add(sums + start, added + start, scale, width);
        if (norm->bias.empty()) {
          kernels.normalize(sums + start, weights[row], norm->epsilon, target + start, width);
        } else {
          kernels.layer_norm(sums + start, weights[row], norm->bias.data(), norm->epsilon, target + start, width);
        }
      });
  queue_gains(uses, output);
  return output;
}

void Pass::normalize(const Rows& rows, std::shared_ptr<const Norm> norm, Index site, Index first_head, Index heads) {
  require_own(rows);
  const Index size = std::ssize(norm->weight);
  require(size > 0 && first_head >= 0 && heads >= 0 && heads <= rows.width / size - first_head,
          "the heads run past the rows");
  queue_rows(rows.count, [=, &kernels = workspace_->kernels, weights = norm_weights(rows, norm->weight, site),
                          data = rows.data(), stride = rows.stride](Index row) {
    for (Index head = first_head; head < first_head + heads; ++head) {
      float* values = data + row * stride + head * size;
      kernels.normalize(values, weights[row], norm->epsilon, values, size);
    }
  });
}

void Pass::rescale(const Rows& rows, float scale, float cap) {
  require_own(rows);
  if (scale == 1 && cap == 0) return;
  queue_rows(rows.count, [=, &kernels = workspace_->kernels, data = rows.data(), stride = rows.stride,
                          width = rows.width](Index row) { kernels.rescale(data + row * stride, scale, cap, width); });
}

void Pass::scale_rows(const Rows& rows, std::vector<float> factors) {
  require_own(rows);
  require(std::ssize(factors) == rows.count, "there must be one factor for each row");
  queue_rows(rows.count, [&kernels = workspace_->kernels, factors = std::move(factors), data = rows.data(),
                          stride = rows.stride, width = rows.width](Index row) {
    if (factors[row] == 0) std::fill_n(data + row * stride, width, 0.0f);
    kernels.rescale(data + row * stride, factors[row], 0, width);
  });
}

void Pass::overwrite(const Rows& rows, Index first_row, Index count, const float* values,
                     std::shared_ptr<const void> owner) {
  require_own(rows);
  require(first_row >= 0 && count >= 0 && count <= rows.count - first_row, "the values run past the rows");
  kept_.push_back(std::move(owner));
  queue_rows(count,
             [values, target = rows.data() + first_row * rows.stride, stride = rows.stride, width = rows.width](
                 Index row) { std::memcpy(target + row * stride, values + row * width, width * sizeof(float)); });
}

Rows Pass::gated_activation(const Rows& input, Activation activation) {
  require_own(input);
  require(input.width % 2 == 0, "the rows must hold a gate and an up half");
  const Rows output = allocate(input.groups, input.count, input.width / 2);
  queue_rows(input.count,
             [&kernels = workspace_->kernels, activation, source = input.data(), source_stride = input.stride,
              target = output.data(), stride = output.stride, width = output.width](Index row) {
               const float* gate = source + row * source_stride;
               kernels.activate(activation, gate, gate + width, target + row * stride, width);
             });
  return output;
}

void Pass::activate(const Rows& rows, Activation activation) {
  require_own(rows);
  queue_rows(rows.count, [&kernels = workspace_->kernels, activation, data = rows.data(), stride = rows.stride,
                          width = rows.width](Index row) {
    kernels.activate(activation, data + row * stride, nullptr, data + row * stride, width);
  });
}

Rows Pass::select(const Rows& input, std::vector<std::int32_t> rows) {
  require_own(input);
  auto groups = std::make_shared<std::vector<Group>>();
  for (Index row : rows) {
    require(row >= 0 && row < input.count, "a selected row does not exist");
    const auto after = std::upper_bound(input.groups->begin(), input.groups->end(), row,
                                        [](Index wanted, const Group& group) { return wanted < group.first_row; });
    add_rows(*groups, 1, std::prev(after)->terms);
  }
  const Rows output = allocate(std::move(groups), std::ssize(rows), input.width);
  queue_rows(output.count, [rows = std::move(rows), source = input.data(), target = output.data(), width = input.width,
                            stride = input.stride](Index row) {
    std::memcpy(target + row * stride, source + rows[row] * stride, width * sizeof(float));
  });
  return output;
}

void Pass::compute(const std::function<void()>& queue_more) {
  require(!phases_.is_running(), "a pass cannot be read while it is computed");
  phases_.run(workspace_->threads, queue_more);
}

}  // namespace lorakit
