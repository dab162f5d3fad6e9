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

}  // namespace

// Made once for all the layers that share a RoPE. The angle is a float32 product, as in transformers.
const float* Pass::rotations(const std::shared_ptr<const Rope>& rope) {
  for (const auto& [known, buffer] : rotations_) {
    if (known == rope) return reinterpret_cast<const float*>(buffer->data());
  }
  const Index half = std::ssize(rope->frequencies);
  const auto buffer = workspace_->borrow(std::ssize(tokens_) * 2 * half);
  float* table = reinterpret_cast<float*>(buffer->data());
  queue_rows(std::ssize(tokens_), [this, rope, table, half](Index row) {
    for (Index i = 0; i < half; ++i) {
      const float angle = float(tokens_[row].position) * rope->frequencies[i];
      table[row * 2 * half + i] = std::cos(angle) * rope->amplitude;
      table[row * 2 * half + half + i] = std::sin(angle) * rope->amplitude;
    }
  });
  rotations_.emplace_back(rope, buffer);
  return table;
}

void Pass::queue_store(const Rows& input, Index layer, const float* rotations) {
  const Index size = cache_->head_size, key_width = cache_->heads * size;
  const float* keys = input.data() + input.width - 2 * key_width;
  queue_rows(input.count, [=, this, stride = input.stride](Index row) {
    const auto [position, blocks] = tokens_[row];
    for (Index head = 0; head < cache_->heads; ++head) {
      const float* key = keys + row * stride + head * size;
      const CacheEntry entry{key, key + key_width, rotations + row * size, blocks[position / kBlockTokens],
                             position % kBlockTokens};
      workspace_->kernels.store(cache_->head(layer, head), entry);
    }
  });
}

Rows Pass::attention(const Rows& input, Index layer, std::shared_ptr<const Rope> rope, float scale) {
  const Index size = cache_->head_size, key_width = cache_->heads * size, width = input.width - 2 * key_width;
  require_own(input);
  require(input.groups == groups_, "attention needs every row of the pass");
  require(layer >= 0 && layer < cache_->layers, "the layer is outside the cache");
  require(width > 0 && width % key_width == 0, "the rows do not match the heads of the cache");
  require(2 * std::ssize(rope->frequencies) == size, "the RoPE does not match the head size");
  const float* table = rotations(rope);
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
                              .rotations = table + row * size,
                              .tokens = std::min(most_tokens, span.rows - done),
                              .group = group,
                              .first_position = span.first_position + done,
                              .blocks = span.blocks.data(),
                              .scale = scale,
                              .output = output.data() + row * output.stride + column,
                              .output_stride = output.stride};
        const Index length = tasks.emplace_back(AttentionTask{cache_->head(layer, head), queries}).length();
        scratch_floats_ = std::max(scratch_floats_, queries.tokens * group * (length + size + kAttentionSlack));
      }
      first_row += span.rows;
    }
  }
  queue_store(input, layer, table);
  const Index count = std::ssize(tasks);
  phases_.push_back({count, [&kernels = workspace_->kernels, tasks = std::move(tasks)](Index task, float* scratch) {
                       kernels.attend(tasks[task].cache, tasks[task].queries, scratch);
                     }});
  return output;
}

}  // namespace lorakit
