// Attention that reads the paged cache in place.
//
// A query's whole row of scores is made first and then summed in token order. A running softmax would
// save that memory, but its bits would depend on where the prompt was cut into chunks.
#pragma once

#include "attention_rows.h"
#include "rope.h"
#include "rowwise.h"

namespace lorakit {
namespace {

Index position_of(const Queries& queries, Index token) { return queries.first_position + token * queries.advance; }

Index window_start(const Queries& queries, Index token) {
  return queries.window ? larger(position_of(queries, token) + 1 - queries.window, 0) : 0;
}

float scale_for(const Queries& queries, Index token) {
  if (queries.growth == 0) return queries.scale;
  const float stretches = position_of(queries, token) / queries.growth_length;
  return queries.scale * (1 + queries.growth * __builtin_logf(1 + stretches));
}

// Attention for one task. `Products` is FloatAttention or IntegerAttention.
template <class Products>
class AttentionTask {
 public:
  AttentionTask(const HeadCache& cache, const SharedPrefixGroup& prefix_group, float* scratch)
      : cache_(cache), group_(prefix_group), shared_blocks_(aligned(prefix_group.shared_blocks)) {
    Index count = 0;
    Index longest = 0;
    for (const Queries* each = group_.members; each < group_.members + group_.count; ++each) {
      count += each->tokens * each->group;
      longest = larger(longest, end_for(*each, each->tokens - 1));
    }
    all_.count = count;
    all_.blocks = group_.members->blocks;
    all_.length = shared_blocks_ * kBlockTokens;
    all_.heads = scratch;
    all_.head_stride = panels_for(cache.head_size) * kPanelWidth;
    all_.scores = scratch + count * all_.head_stride;
    // An odd number of lines between rows keeps them out of each other's cache sets.
    all_.score_stride = parts_of(longest, kRunTokens) * kRunTokens + kBlockTokens;
    all_.resumes = false;
  }

  // The shared blocks are read once for all members. Each sum goes on from there, so sharing changes no bit.
  void run() const {
    float* totals = all_.scores + all_.count * all_.score_stride;
    for_each_member([&](const Queries& queries, const AttentionRows& own, Index) { turn_queries(queries, own); });
    if (all_.length) Products::score(cache_, all_);
    for_each_member([&](const Queries& queries, const AttentionRows& own, Index row) {
      Products::score(cache_, own.after(shared_blocks_));
      soften_rows(queries, own, totals + row);
    });
    if (all_.length) Products::mix(cache_, all_);
    for_each_member([&](const Queries& queries, const AttentionRows& own, Index row) {
      Products::mix(cache_, own.after(shared_blocks_));
      write_mixed(queries, own, totals + row);
    });
  }

 private:
  static Index aligned(Index blocks) { return blocks - blocks % Products::kAlignedBlocks; }

  static Index skipped_blocks(const Queries& queries) { return aligned(window_start(queries, 0) / kBlockTokens); }

  // How many tokens after the skipped blocks a query sees.
  static Index end_for(const Queries& queries, Index token) {
    return larger(position_of(queries, token) + 1, queries.least_end) - skipped_blocks(queries) * kBlockTokens;
  }

  // Calls body(queries, its rows with all that they see, its first row) for each member.
  LORAKIT_INLINE void for_each_member(auto body) const {
    for (Index index = 0, row = 0; index < group_.count; ++index) {
      const Queries& queries = group_.members[index];
      AttentionRows own = all_;
      own.count = queries.tokens * queries.group;
      own.blocks = queries.blocks + skipped_blocks(queries);
      own.length = end_for(queries, queries.tokens - 1);
      own.heads += row * all_.head_stride;
      own.scores += row * all_.score_stride;
      body(queries, own, row);
      row += own.count;
    }
  }

  void turn_queries(const Queries& queries, const AttentionRows& rows) const {
    const Index size = cache_.head_size;
    for (Index row = 0; row < rows.count; ++row) {
      const Index token = row / queries.group;
      const Index head = row % queries.group;
      float* query = rows.heads + row * rows.head_stride;
      const Rotation rotation{queries.rotation.values + token * 2 * queries.rotation.pairs, queries.rotation.pairs};
      rotate(queries.input + token * queries.input_stride + head * size, rotation, size,
             [query, scale = scale_for(queries, token)](Index i, float value) { query[i] = value * scale; });
      Products::prepare_query(query, size, rows.head_stride);
    }
  }

  void soften_rows(const Queries& queries, const AttentionRows& rows, float* totals) const {
    for (Index row = 0; row < rows.count; ++row) {
      const Index token = row / queries.group;
      const Index first = window_start(queries, token) - skipped_blocks(queries) * kBlockTokens;
      const Index end = end_for(queries, token);
      const float sink = queries.sinks ? queries.sinks[row % queries.group] : kNoSink;
      float* scores = rows.scores + row * rows.score_stride;
      if (queries.cap != 0) rescale(scores, 1, queries.cap, end);
      totals[row] = Products::soften(cache_, rows, scores, first, end, sink);
    }
  }

  void write_mixed(const Queries& queries, const AttentionRows& rows, const float* totals) const {
    const Index size = cache_.head_size;
    for (Index row = 0; row < rows.count; ++row) {
      float* output = queries.output + row / queries.group * queries.output_stride + row % queries.group * size;
      const float* mixed = rows.heads + row * rows.head_stride;
      const float share = 1 / totals[row];
      for (Index i = 0; i < size; ++i) output[i] = mixed[i] * share;
    }
  }

  const HeadCache& cache_;
  const SharedPrefixGroup& group_;
  const Index shared_blocks_;
  AttentionRows all_;  // the rows of every member, with the blocks that they share
};

template <class Products>
void attend(const HeadCache& cache, const SharedPrefixGroup& prefix_group, float* scratch) {
  AttentionTask<Products>(cache, prefix_group, scratch).run();
}

}  // namespace
}  // namespace lorakit
