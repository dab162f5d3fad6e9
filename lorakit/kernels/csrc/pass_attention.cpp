// Attention as two phases: write the new keys and values, then let every query read its past.
#include <algorithm>
#include <cmath>

#include "pass.h"

namespace lorakit {
namespace {

// Query rows that share one read of the keys and values. More would push their scores out of the cache.
constexpr Index kQueryRowsPerTask = 24;

struct AttentionTask {
  HeadCache cache;
  Queries queries;

  Index length() const { return queries.first_position + queries.tokens; }
};

Rotation of_row(Rotation first, Index row) { return {first.values + row * 2 * first.pairs, first.pairs}; }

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
    for (Index i = 0; i < pairs; ++i) {
      const float angle = float(position) * frequencies[i];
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

Rows Pass::attention(const Rows& input, Index layer, std::shared_ptr<const AttentionStyle> style) {
  const Index size = cache_->head_size, key_width = cache_->heads * size, width = input.width - 2 * key_width;
  require_own(input);
  require(input.groups == groups_, "attention needs every row of the pass");
  require(layer >= 0 && layer < cache_->layers, "the layer is outside the cache");
  require(width > 0 && width % key_width == 0, "the rows do not match the heads of the cache");
  const Index pairs = std::ssize(style->frequencies);
  require(2 * pairs <= size && std::ssize(style->long_frequencies) == pairs, "the RoPE does not match the head size");
  require(style->window >= 0, "a window cannot be negative");
  const Rotation rotation{rotations(style), pairs};
  const Rows output = allocate(groups_, input.count, width);
  const Index group = width / key_width, most_tokens = std::max<Index>(kQueryRowsPerTask / group, 1);

  // Head by head, so that sequences which share a prefix find it in the processor's cache.
  std::vector<AttentionTask> tasks;
  for (Index head = 0; head < cache_->heads; ++head) {
    Index first_row = 0;
    for (const Span& span : spans_) {
      for (Index done = 0; done < span.rows; done += most_tokens) {
        const Index row = first_row + done, column = head * group * size;
        const Queries queries{.input = input.data() + row * input.stride + column,
                              .input_stride = input.stride,
                              .rotation = of_row(rotation, row),
                              .tokens = std::min(most_tokens, span.rows - done),
                              .group = group,
                              .first_position = span.first_position + done,
                              .blocks = span.blocks.data(),
                              .scale = style->scale,
                              .window = style->window,
                              .cap = style->cap,
                              .output = output.data() + row * output.stride + column,
                              .output_stride = output.stride};
        const Index length = tasks.emplace_back(AttentionTask{cache_->head(layer, head), queries}).length();
        scratch_floats_ = std::max(scratch_floats_, queries.tokens * group * (length + size + kAttentionSlack));
      }
      first_row += span.rows;
    }
  }
  queue_store(input, layer, rotation);
  const Index count = std::ssize(tasks);
  phases_.push_back({count, [&kernels = workspace_->kernels, tasks = std::move(tasks)](Index task, float* scratch) {
                       kernels.attend(tasks[task].cache, tasks[task].queries, scratch);
                     }});
  return output;
}

}  // namespace lorakit
