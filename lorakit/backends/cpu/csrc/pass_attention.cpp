// Attention as two phases: write the new keys and values, then let every query read its past.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <utility>

#include "pass.h"

namespace lorakit {
namespace {

// Query rows that share one read of the keys and values. More would push their scores out of the cache.
constexpr Index kQueryRowsPerTask = 24;
constexpr Index kTasksForThread = 3;

Rotation of_row(Rotation first, Index row) { return {first.values + row * 2 * first.pairs, first.pairs}; }

void check_style(const AttentionStyle& style, Index size) {
  const Index pairs = std::ssize(style.frequencies);
  require(2 * pairs <= size && std::ssize(style.long_frequencies) == pairs, "the RoPE does not match the head size");
  require(std::ssize(style.axes) == pairs, "each pair needs an axis");
  for (Index axis : style.axes) require(axis >= 0 && axis < kRotaryAxes, "an axis does not exist");
  require(style.growth_length > 0, "the length over which queries grow must be positive");
}

void check_window(const Span& span, Index window) {
  const Index first_seen = std::max<Index>(span.first_position + 1 - window, 0);
  require(span.forgotten_blocks * kBlockTokens <= first_seen, "a block inside the window is gone");
}

// Of rows that hold fused queries, keys and values.
Index query_width(const Rows& input, const Cache& cache) {
  const Index key_width = cache.heads * cache.head_size;
  const Index width = input.width - 2 * key_width;
  require(width > 0 && width % key_width == 0, "the rows do not match the heads of the cache");
  return width;
}

// Cuts the queries of one span and key/value head into tasks.
void add_tasks(const HeadCache& cache, const Queries& whole, AttentionPlan& plan) {
  const Index most_tokens = std::max<Index>(kQueryRowsPerTask / whole.group, 1);
  for (Index done = 0; done < whole.tokens; done += most_tokens) {
    plan.tasks.push_back({cache, std::ssize(plan.queries), 1, 0});
    Queries& part = plan.queries.emplace_back(whole);
    part.input += done * whole.input_stride;
    part.output += done * whole.output_stride;
    part.rotation = of_row(whole.rotation, done);
    part.tokens = std::min(most_tokens, whole.tokens - done);
    part.first_position += done * whole.advance;
  }
}

// How many of the first readers go into one task, and how many blocks they all share. One that shares less than
// half of what the others do would take more from them than it gains.
std::pair<Index, Index> first_prefix_group(std::span<const Reader> readers, Index most_tokens) {
  Index count = 1, tokens = readers[0].rows, shared = 0;
  for (; count < std::ssize(readers); ++count) {
    const Reader& next = readers[count];
    tokens += next.rows;
    if (tokens > most_tokens || 2 * next.shared_blocks <= shared) break;
    shared = count == 1 ? next.shared_blocks : std::min(shared, next.shared_blocks);
  }
  return {count, shared};
}

Queries queries_at(const Rows& input, const Rows& output, Index row, Index tokens, Index head, const Cache& cache) {
  const Index group = output.width / (cache.heads * cache.head_size), column = head * group * cache.head_size;
  Queries queries{};
  queries.input = input.data() + row * input.stride + column;
  queries.input_stride = input.stride;
  queries.output = output.data() + row * output.stride + column;
  queries.output_stride = output.stride;
  queries.tokens = tokens;
  queries.group = group;
  return queries;
}

}  // namespace

// Made once for all the layers of a style. The angle is a float32 product, as in transformers.
const float* Pass::rotations(const std::shared_ptr<const AttentionStyle>& style) {
  for (const auto& [known, buffer] : rotations_) {
    if (known == style) return reinterpret_cast<const float*>(buffer->data());
  }
  const Index pairs = std::ssize(style->frequencies);
  const auto buffer = workspace_->borrow(std::ssize(tokens_) * 2 * pairs);
  float* table = reinterpret_cast<float*>(buffer->data());
  queue_rows(std::ssize(tokens_), [this, style, table, pairs](Index row) {
    const auto [position, span] = tokens_[row];
    const auto& frequencies = span->long_rope ? style->long_frequencies : style->frequencies;
    const Index first_axis = (position - span->first_position) * kRotaryAxes;
    for (Index i = 0; i < pairs; ++i) {
      const Index turns = span->rotary.empty() ? position : span->rotary[first_axis + style->axes[i]];
      const float angle = float(turns) * frequencies[i];
      table[row * 2 * pairs + i] = std::cos(angle) * style->amplitude;
      table[row * 2 * pairs + pairs + i] = std::sin(angle) * style->amplitude;
    }
  });
  rotations_.emplace_back(style, buffer);
  return table;
}

const std::vector<Reader>& Pass::readers() {
  if (!readers_.empty()) return readers_;
  Index row = 0;
  for (const Span& span : spans_) {
    readers_.push_back({&span, row, row, span.rows, 0});
    row += span.rows;
  }
  order_by_prefix(readers_);
  return readers_;
}

void Pass::order_by_prefix(std::vector<Reader>& readers) const {
  if (!cache_) return;  // layers with a window share nothing
  std::stable_sort(readers.begin(), readers.end(),
                   [](const Reader& a, const Reader& b) { return a.span->blocks < b.span->blocks; });
  for (std::size_t index = 1; index < readers.size(); ++index) {
    const Span &before = *readers[index - 1].span, &span = *readers[index].span;
    const auto first = span.blocks.begin(),
               last = first + std::min(before.first_position, span.first_position) / kBlockTokens;
    readers[index].shared_blocks = std::mismatch(first, last, before.blocks.begin()).first - first;
  }
}

void Pass::queue_store(const Rows& input, Index layer, Index window, Rotation rotation) {
  const Cache* cache = &require_cache(layer, window);
  const Index size = cache->head_size, key_width = cache->heads * size;
  const float* keys = input.data() + input.width - 2 * key_width;
  queue_rows(input.count, [=, this, stride = input.stride](Index row) {
    const auto [position, span] = tokens_[row];
    const Index block = span->blocks_for(window)[position / kBlockTokens];
    for (Index head = 0; head < cache->heads; ++head) {
      const float* key = keys + row * stride + head * size;
      const CacheEntry entry{key, key + key_width, of_row(rotation, row), block, position % kBlockTokens};
      const HeadCache own = cache->head(layer, head);
      workspace_->attention(own.format).store(own, entry);
    }
  });
}

const Cache& Pass::require_cache(Index layer, Index window) const {
  require(window >= 0, "a window cannot be negative");
  const Cache* cache = (window ? window_cache_ : cache_).get();
  require(cache && layer >= 0 && layer < cache->layers, "the layer is outside the cache");
  return *cache;
}

// Gives the cache of the layer.
const Cache& Pass::require_style(Index layer, const AttentionStyle& style) const {
  const Cache& cache = require_cache(layer, style.window);
  check_style(style, cache.head_size);
  if (style.window) {
    for (const Span& span : spans_) check_window(span, style.window);
  }
  return cache;
}

void Pass::require_every_row(const Rows& input) const {
  require_own(input);
  require(input.groups == groups_, "attention needs every row of the pass");
}

void Pass::queue_attention(AttentionPlan plan) {
  Index scratch_floats = 0;
  for (const auto& task : plan.tasks) {
    Index rows = 0, longest = 0;
    for (const Queries& queries : std::span(plan.queries).subspan(task.first, task.count)) {
      rows += queries.tokens * queries.group;
      longest = std::max({longest, queries.first_position + queries.tokens, queries.least_end});
    }
    scratch_floats = std::max(scratch_floats, rows * (longest + task.cache.head_size + kAttentionSlack));
  }
  const Index count = std::ssize(plan.tasks);
  queue_phase(count, scratch_floats, [&workspace = *workspace_, plan = std::move(plan)](Index index, float* scratch) {
    const auto& task = plan.tasks[index];
    const SharedPrefixGroup group{&plan.queries[task.first], task.count, task.shared_blocks};
    workspace.attention(task.cache.format).attend(task.cache, group, scratch);
  });
}

AttentionPlan Pass::plan_attention(const Rows& input, const Rows& output, const std::vector<Reader>& readers,
                                   Index layer, const std::shared_ptr<const AttentionStyle>& style,
                                   const Sinks* sinks) {
  const Cache& cache = require_cache(layer, style->window);
  const Index group = output.width / (cache.heads * cache.head_size);
  const Rotation rotation{rotations(style), std::ssize(style->frequencies)};

  const auto queries_of = [&](const Reader& reader, Index head) {
    const Span& span = *reader.span;
    Queries queries = queries_at(input, output, reader.first_row, reader.rows, head, cache);
    queries.rotation = of_row(rotation, reader.first_token);
    queries.first_position = tokens_[reader.first_token].position;
    queries.advance = 1;
    queries.least_end = span.bidirectional && style->looks_ahead ? span.first_position + span.rows : 0;
    queries.blocks = span.blocks_for(style->window).data();
    queries.scale = style->scale;
    queries.growth = style->query_growth;
    queries.growth_length = style->growth_length;
    queries.sinks = sinks ? sinks->scores.data() + head * group : nullptr;
    queries.window = style->window;
    queries.cap = style->cap;
    return queries;
  };
  // Sharing must leave tasks for every thread. Windows begin at different blocks, and so share nothing.
  const Index for_threads = input.count * cache.heads / (kTasksForThread * workspace_->threads);
  const Index most_tokens = style->window ? 0 : std::min(kQueryRowsPerTask / group, for_threads);
  AttentionPlan plan;
  for (Index head = 0; head < cache.heads; ++head) {
    for (std::span rest(readers); !rest.empty();) {
      const auto [count, shared] = first_prefix_group(rest, most_tokens);
      if (count == 1) {
        add_tasks(cache.head(layer, head), queries_of(rest[0], head), plan);
      } else {
        plan.tasks.push_back({cache.head(layer, head), std::ssize(plan.queries), count, shared});
        for (const Reader& reader : rest.first(count)) plan.queries.push_back(queries_of(reader, head));
      }
      rest = rest.subspan(count);
    }
  }
  return plan;
}

Rows Pass::attention(const Rows& input, Index layer, std::shared_ptr<const AttentionStyle> style,
                     std::shared_ptr<const Sinks> sinks) {
  require_every_row(input);
  const Cache& cache = require_style(layer, *style);
  const Rows output = allocate(groups_, input.count, query_width(input, cache));
  if (sinks) {
    require(std::ssize(sinks->scores) == output.width / cache.head_size, "there must be one sink for each query head");
    kept_.push_back(sinks);
  }
  AttentionPlan plan = plan_attention(input, output, readers(), layer, style, sinks.get());
  queue_store(input, layer, style->window, {rotations(style), std::ssize(style->frequencies)});
  queue_attention(std::move(plan));
  return output;
}

Rows Pass::shared_attention(const Rows& input, const std::vector<std::int32_t>& indices, Index layer,
                            std::shared_ptr<const AttentionStyle> style) {
  require_own(input);
  const Cache& cache = require_style(layer, *style);
  require(input.width % (cache.heads * cache.head_size) == 0, "the rows do not match the heads of the cache");
  require(std::ssize(indices) == input.count, "there must be one index for each query");
  std::vector<Reader> runs;
  for (Index row = 0; row < input.count; ++row) {
    const Index token = indices[row];
    require(token >= 0 && token < std::ssize(tokens_), "a selected row does not exist");
    const Span* span = tokens_[token].span;
    const bool continues = row > 0 && token == indices[row - 1] + 1 && span == runs.back().span;
    if (!continues) runs.push_back({span, row, token, 0, 0});
    ++runs.back().rows;
  }
  order_by_prefix(runs);
  const Rows output = allocate(input.groups, input.count, input.width);
  queue_attention(plan_attention(input, output, runs, layer, style, nullptr));
  return output;
}

Rows Pass::bidirectional_attention(const Rows& input, float scale) {
  require_every_row(input);
  const Cache& cache = require_cache(0, 0);
  const Rows output = allocate(groups_, input.count, query_width(input, cache));
  AttentionPlan plan;
  for (const Reader& reader : readers()) {
    const Span& span = *reader.span;
    for (Index head = 0; head < cache.heads; ++head) {
      // Every row is a query at the span's last position.
      Queries queries = queries_at(input, output, reader.first_row, span.rows, head, cache);
      queries.first_position = span.first_position + span.rows - 1;
      queries.blocks = span.blocks.data();
      queries.scale = scale;
      add_tasks(cache.head(0, head), queries, plan);
    }
  }
  queue_store(input, 0, 0, {});
  queue_attention(std::move(plan));
  return output;
}

void Pass::store(const Rows& input, Index layer) {
  require_every_row(input);
  const Cache& cache = require_cache(layer, 0);
  require(input.width == 2 * cache.heads * cache.head_size, "the rows do not match the heads of the cache");
  queue_store(input, layer, 0, {});
}

Rows Pass::cross_attention(const Rows& input, Index layer, float scale) {
  require_every_row(input);
  const Rows output = allocate(groups_, input.count, input.width);
  AttentionPlan plan;
  Index next_row = 0;
  for (const Span& span : spans_) {
    const Index row = std::exchange(next_row, next_row + span.rows);
    if (!span.image) continue;
    const auto& [cache, first, end] = *span.image;
    require(layer >= 0 && layer < cache->layers, "the layer is outside the image's cache");
    require(input.width % (cache->heads * cache->head_size) == 0, "the rows do not match the heads of the image");
    const auto blocks = std::make_shared<std::vector<std::int32_t>>(cache->blocks);
    std::iota(blocks->begin(), blocks->end(), 0);
    kept_.push_back(blocks);
    for (Index head = 0; head < cache->heads; ++head) {
      // Every row is a query at the view's last position, with a window as long as the view.
      Queries queries = queries_at(input, output, row, span.rows, head, *cache);
      queries.first_position = end - 1;
      queries.window = end - first;
      queries.blocks = blocks->data();
      queries.scale = scale;
      add_tasks(cache->head(layer, head), queries, plan);
    }
  }
  queue_attention(std::move(plan));
  return output;
}

}  // namespace lorakit
