// Attention as two phases: write the new keys and values, then let every query read its past.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "pass.h"

namespace lorakit {
namespace {

// Query rows that share one read of the keys and values. More would push their scores out of the cache.
constexpr Index kQueryRowsPerTask = 24;

Rotation of_row(Rotation first, Index row) { return {first.values + row * 2 * first.pairs, first.pairs}; }

// Cuts the queries of one span and key/value head into tasks.
void add_tasks(const HeadCache& cache, const Queries& whole, std::vector<AttentionTask>& tasks) {
  const Index most_tokens = std::max<Index>(kQueryRowsPerTask / whole.group, 1);
  for (Index done = 0; done < whole.tokens; done += most_tokens) {
    Queries& part = tasks.emplace_back(AttentionTask{cache, whole}).queries;
    part.input += done * whole.input_stride;
    part.output += done * whole.output_stride;
    part.rotation = of_row(whole.rotation, done);
    part.tokens = std::min(most_tokens, whole.tokens - done);
    part.first_position += done * whole.advance;
  }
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

void Pass::queue_store(const Rows& input, Index layer, Rotation rotation) {
  const Index size = cache_->head_size, key_width = cache_->heads * size;
  const float* keys = input.data() + input.width - 2 * key_width;
  queue_rows(input.count, [=, this, stride = input.stride](Index row) {
    const auto [position, span] = tokens_[row];
    for (Index head = 0; head < cache_->heads; ++head) {
      const float* key = keys + row * stride + head * size;
      const CacheEntry entry{key, key + key_width, of_row(rotation, row), span->blocks[position / kBlockTokens],
                             position % kBlockTokens};
      workspace_->kernels.store(cache_->head(layer, head), entry);
    }
  });
}

void Pass::require_cache(const Rows& input, Index layer) const {
  require_own(input);
  require(cache_ && layer >= 0 && layer < cache_->layers, "the layer is outside the cache");
  require(input.groups == groups_, "attention needs every row of the pass");
}

void Pass::queue_attention(std::vector<AttentionTask> tasks) {
  for (const auto& [cache, queries] : tasks) {
    const Index floats = queries.first_position + queries.tokens + cache.head_size + kAttentionSlack;
    scratch_floats_ = std::max(scratch_floats_, queries.tokens * queries.group * floats);
  }
  const Index count = std::ssize(tasks);
  phases_.push_back({count, [&kernels = workspace_->kernels, tasks = std::move(tasks)](Index task, float* scratch) {
                       kernels.attend(tasks[task].cache, tasks[task].queries, scratch);
                     }});
}

Rows Pass::attention(const Rows& input, Index layer, std::shared_ptr<const AttentionStyle> style) {
  require_cache(input, layer);
  const Index size = cache_->head_size, key_width = cache_->heads * size, width = input.width - 2 * key_width;
  require(width > 0 && width % key_width == 0, "the rows do not match the heads of the cache");
  const Index pairs = std::ssize(style->frequencies);
  require(2 * pairs <= size && std::ssize(style->long_frequencies) == pairs, "the RoPE does not match the head size");
  require(std::ssize(style->axes) == pairs, "each pair needs an axis");
  for (Index axis : style->axes) require(axis >= 0 && axis < kRotaryAxes, "an axis does not exist");
  require(style->window >= 0, "a window cannot be negative");
  const Rotation rotation{rotations(style), pairs};
  const Rows output = allocate(groups_, input.count, width);

  // Head by head, so that sequences which share a prefix find it in the processor's cache.
  std::vector<AttentionTask> tasks;
  for (Index head = 0; head < cache_->heads; ++head) {
    Index row = 0;
    for (const Span& span : spans_) {
      Queries queries = queries_at(input, output, row, span.rows, head, *cache_);
      queries.rotation = of_row(rotation, row);
      queries.first_position = span.first_position;
      queries.advance = 1;
      queries.blocks = span.blocks.data();
      queries.scale = style->scale;
      queries.window = style->window;
      queries.cap = style->cap;
      add_tasks(cache_->head(layer, head), queries, tasks);
      row += span.rows;
    }
  }
  queue_store(input, layer, rotation);
  queue_attention(std::move(tasks));
  return output;
}

void Pass::store(const Rows& input, Index layer) {
  require_cache(input, layer);
  require(input.width == 2 * cache_->heads * cache_->head_size, "the rows do not match the heads of the cache");
  queue_store(input, layer, {});
}

Rows Pass::cross_attention(const Rows& input, Index layer, float scale) {
  require_own(input);
  require(input.groups == groups_, "attention needs every row of the pass");
  const Rows output = allocate(groups_, input.count, input.width);
  std::vector<AttentionTask> tasks;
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
      add_tasks(cache->head(layer, head), queries, tasks);
    }
  }
  queue_attention(std::move(tasks));
  return output;
}

}  // namespace lorakit
