// Attention that reads the paged cache in place.
//
// A query's whole row of scores is made first and then summed in token order. A running softmax would
// save that memory, but its bits would depend on where the prompt was cut into chunks.
#pragma once

#include "rowwise.h"
#include "store.h"
#include "tiling.h"

namespace lorakit {
namespace {

// Some query rows and a run of their past. There is a row for each token and query head.
struct AttentionRows {
  Index count;
  const std::int32_t* blocks;
  Index length;
  float* heads;  // the queries, and later the mixed values
  Index head_stride;
  float* scores;
  Index score_stride;
  bool resumes;  // whether the values of an earlier run have been mixed already

  AttentionRows after(Index skipped) const {
    const Index tokens = skipped * kBlockTokens;
    return {count, blocks + skipped, length - tokens, heads, head_stride, scores + tokens, score_stride, skipped > 0};
  }
};

template <int Rows, int Panels, Format format>
__attribute__((noinline)) void score_tile(const HeadCache& cache, const AttentionRows& rows, Index row, Index block) {
  const auto keys = [&](Index index) { return cache.keys + rows.blocks[index] * cache.block_bytes; };
  const char* panels[Panels];
  LORAKIT_UNROLL
  for (int index = 0; index < Panels; ++index) panels[index] = keys(block + index);
  const Index ahead = keys(smaller(block + 2 * Panels, panels_for(rows.length) - 1)) - panels[0];
  Tile<Rows, Panels> tile;
  const float* queries = rows.heads + row * rows.head_stride;
  tile.template accumulate<format>(queries, rows.head_stride, panels, cache.head_size, IntoFirstCache{ahead});
  tile.save_to(rows.scores + row * rows.score_stride + block * kBlockTokens, rows.score_stride);
}

// Stops exactly at the last token: the rest of its block may hold anything, and 0 * NaN is not 0.
template <int Rows, int Panels, Format format>
__attribute__((noinline)) void mix_tile(const HeadCache& cache, const AttentionRows& rows, Index row, Index panel) {
  const Index blocks = panels_for(rows.length);
  const char* start = cache.values + panel * kValuePanelBytes<format>;
  const auto values = [&](Index index) { return start + rows.blocks[index] * cache.block_bytes; };
  float* mixed = rows.heads + row * rows.head_stride + panel * kPanelWidth;
  Tile<Rows, Panels> tile;
  if (rows.resumes) tile.load_from(mixed, rows.head_stride);
  const auto add_block = [&](Index block, Index tokens) __attribute__((always_inline)) {
    const char* panels[Panels];
    LORAKIT_UNROLL
    for (int index = 0; index < Panels; ++index) panels[index] = values(block) + index * kValuePanelBytes<format>;
    const Index ahead = values(smaller(block + 3, blocks - 1)) - panels[0];
    const float* weights = rows.scores + row * rows.score_stride + block * kBlockTokens;
    tile.template accumulate<format>(weights, rows.score_stride, panels, tokens, IntoFirstCache{ahead});
  };
  // With the last block in this loop, GCC would keep one of the sums in memory.
  for (Index block = 0; block < rows.length / kBlockTokens; ++block) add_block(block, kBlockTokens);
  if (rows.length % kBlockTokens) add_block(blocks - 1, rows.length % kBlockTokens);
  tile.save_to(mixed, rows.head_stride);
}

template <Format format>
void score(const HeadCache& cache, const AttentionRows& rows) {
  cover(rows.count, panels_for(rows.length), [&]<int Rows, int Panels>(Index row, Index block) {
    score_tile<Rows, Panels, format>(cache, rows, row, block);
  });
}

template <Format format>
void mix(const HeadCache& cache, const AttentionRows& rows) {
  cover(rows.count, panels_for(cache.head_size),
        [&]<int Rows, int Panels>(Index row, Index panel) { mix_tile<Rows, Panels, format>(cache, rows, row, panel); });
}

Index window_start(const Queries& queries, Index end) {
  return queries.window ? end - smaller(end, queries.window) : 0;
}

// Only whole blocks are skipped, so that a token keeps its vector lane, and the sums their order.
Index skipped_blocks(const Queries& queries) {
  return window_start(queries, queries.first_position + 1) / kBlockTokens;
}

// How many tokens after the skipped blocks a query sees.
Index end_for(const Queries& queries, Index token) {
  return queries.first_position + 1 + token * queries.advance - skipped_blocks(queries) * kBlockTokens;
}

// All the rows of a group, with the run that they share.
AttentionRows shared_rows(const HeadCache& cache, const SharedPrefixGroup& prefix_group, float* scratch) {
  Index count = 0, longest = 0;
  for (const Queries* each = prefix_group.members; each < prefix_group.members + prefix_group.count; ++each) {
    count += each->tokens * each->group;
    longest = larger(longest, end_for(*each, each->tokens - 1));
  }
  const Index head_stride = panels_for(cache.head_size) * kPanelWidth;
  // An odd number of lines between rows keeps them out of each other's cache sets.
  const Index score_stride = padded(longest) | kBlockTokens;
  return {count,
          prefix_group.members->blocks,
          prefix_group.shared_blocks * kBlockTokens,
          scratch,
          head_stride,
          scratch + count * head_stride,
          score_stride,
          false};
}

// Calls body(queries, its rows with all that they see, its first row) for each member.
LORAKIT_INLINE void for_each_member(const SharedPrefixGroup& prefix_group, const AttentionRows& all, auto body) {
  for (Index index = 0, row = 0; index < prefix_group.count; ++index) {
    const Queries& queries = prefix_group.members[index];
    AttentionRows own = all;
    own.count = queries.tokens * queries.group;
    own.blocks = queries.blocks + skipped_blocks(queries);
    own.length = end_for(queries, queries.tokens - 1);
    own.heads += row * all.head_stride;
    own.scores += row * all.score_stride;
    body(queries, own, row);
    row += own.count;
  }
}

template <Format format>
void turn_queries(const Queries& queries, const AttentionRows& rows, Index size) {
  for (Index row = 0; row < rows.count; ++row) {
    const Index token = row / queries.group, head = row % queries.group;
    float* query = rows.heads + row * rows.head_stride;
    const Rotation rotation{queries.rotation.values + token * 2 * queries.rotation.pairs, queries.rotation.pairs};
    rotate(queries.input + token * queries.input_stride + head * size, rotation, size,
           [query, scale = queries.scale](Index i, float value) { query[i] = value * scale; });
  }
}

template <Format format>
void soften_rows(const Queries& queries, const AttentionRows& rows, float* totals) {
  for (Index row = 0; row < rows.count; ++row) {
    const Index end = end_for(queries, row / queries.group);
    float* scores = rows.scores + row * rows.score_stride;
    if (queries.cap != 0) rescale(scores, 1, queries.cap, end);
    totals[row] = soften<format>(scores, window_start(queries, end), end, padded(rows.length));
  }
}

void write_mixed(const Queries& queries, const AttentionRows& rows, const float* totals, Index size) {
  for (Index row = 0; row < rows.count; ++row) {
    float* output = queries.output + row / queries.group * queries.output_stride + row % queries.group * size;
    const float share = 1 / totals[row];
    for (Index i = 0; i < size; ++i) output[i] = rows.heads[row * rows.head_stride + i] * share;
  }
}

// The shared blocks are read once for all members. Each sum goes on from there, so sharing changes no bit.
template <Format format>
void attend_as(const HeadCache& cache, const SharedPrefixGroup& prefix_group, float* scratch) {
  const AttentionRows all = shared_rows(cache, prefix_group, scratch);
  float* totals = all.scores + all.count * all.score_stride;
  for_each_member(prefix_group, all, [&](const Queries& queries, const AttentionRows& own, Index) {
    turn_queries<format>(queries, own, cache.head_size);
  });
  if (all.length) score<format>(cache, all);
  for_each_member(prefix_group, all, [&](const Queries& queries, const AttentionRows& own, Index row) {
    score<format>(cache, own.after(prefix_group.shared_blocks));
    soften_rows<format>(queries, own, totals + row);
  });
  if (all.length) mix<format>(cache, all);
  for_each_member(prefix_group, all, [&](const Queries& queries, const AttentionRows& own, Index row) {
    mix<format>(cache, own.after(prefix_group.shared_blocks));
    write_mixed(queries, own, totals + row, cache.head_size);
  });
}

void attend(const HeadCache& cache, const SharedPrefixGroup& prefix_group, float* scratch) {
  if (cache.format == Format::float32) return attend_as<Format::float32>(cache, prefix_group, scratch);
  attend_as<Format::bfloat16>(cache, prefix_group, scratch);
}

}  // namespace
}  // namespace lorakit
