// The products of attention in float32.
#pragma once

#include "attention_rows.h"
#include "rope.h"
#include "tiling.h"

namespace lorakit {
namespace {

// The keys of a block are one panel with the tokens as its outputs. Its values are panels with them as their inputs.
void store_floats(const HeadCache& cache, const CacheEntry& entry) {
  auto* keys = reinterpret_cast<float*>(cache.keys + entry.block * cache.key_block_bytes);
  auto* values = reinterpret_cast<float*>(cache.values + entry.block * cache.value_block_bytes);
  const Index size = cache.head_size;
  rotate(entry.key, entry.rotation, size, [&](Index i, float key) { keys[i * kPanelWidth + entry.offset] = key; });
  for (std::size_t i = 0; i < std::size_t(size); ++i)
    values[(i / kPanelWidth * kBlockTokens + entry.offset) * kPanelWidth + i % kPanelWidth] = entry.value[i];
}

struct FloatAttention {
  // Work starts at a whole block, so that a token keeps its vector lane, and the sums their order.
  static constexpr Index kAlignedBlocks = 1;

  static void prepare_query(float*, Index, Index) {}

  static void score(const HeadCache& cache, const AttentionRows& rows) {
    cover(rows.count, panels_for(rows.length),
          [&]<int Rows, int Panels>(Index row, Index block) { score_tile<Rows, Panels>(cache, rows, row, block); });
  }

  // Turns one row's scores into weights, and gives what its mixed values must be divided by.
  static float soften(const HeadCache&, const AttentionRows& rows, float* scores, Index first, Index end, float sink) {
    const Index width = parts_of(rows.length, kSoftenedScores) * kSoftenedScores;
    const float highest = mask_scores(scores, first, end, width);
    Floats sum{};
    for (Index i = 0; i < width; i += kSoftenedScores) {
      Floats weights[kSoftenedTogether];
      weigh(scores + i, highest, weights);
      LORAKIT_UNROLL
      for (int vector = 0; vector < kSoftenedTogether; ++vector) {
        save(scores + i + vector * kLanes, weights[vector]);
        sum += weights[vector];
      }
    }
    return lane_sum(sum) + sink_weight(sink, highest);
  }

  static void mix(const HeadCache& cache, const AttentionRows& rows) {
    cover(rows.count, panels_for(cache.head_size),
          [&]<int Rows, int Panels>(Index row, Index panel) { mix_tile<Rows, Panels>(cache, rows, row, panel); });
  }

 private:
  template <int Rows, int Panels>
  __attribute__((noinline)) static void score_tile(const HeadCache& cache, const AttentionRows& rows, Index row,
                                                   Index block) {
    const char* panels[Panels];
    LORAKIT_UNROLL
    for (int index = 0; index < Panels; ++index) panels[index] = rows.keys(cache, block + index);
    const Index ahead = rows.keys(cache, block + 2 * Panels) - panels[0];
    Tile<Rows, Panels> tile;
    const float* queries = rows.heads + row * rows.head_stride;
    tile.template accumulate<Format::float32>(queries, rows.head_stride, panels, cache.head_size,
                                              IntoFirstCache{ahead});
    tile.save_to(rows.scores + row * rows.score_stride + block * kBlockTokens, rows.score_stride);
  }

  // Stops exactly at the last token: the rest of its block may hold anything, and 0 * NaN is not 0.
  template <int Rows, int Panels>
  __attribute__((noinline)) static void mix_tile(const HeadCache& cache, const AttentionRows& rows, Index row,
                                                 Index panel) {
    float* mixed = rows.heads + row * rows.head_stride + panel * kPanelWidth;
    Tile<Rows, Panels> tile;
    if (rows.resumes) tile.load_from(mixed, rows.head_stride);
    const auto add_block = [&](Index block, Index tokens) __attribute__((always_inline)) {
      const char* values = rows.values(cache, block);
      const char* panels[Panels];
      LORAKIT_UNROLL
      for (int index = 0; index < Panels; ++index) panels[index] = values + (panel + index) * kBlockTokens * kLineBytes;
      const Index ahead = rows.values(cache, block + 3) - values;
      const float* weights = rows.scores + row * rows.score_stride + block * kBlockTokens;
      tile.template accumulate<Format::float32>(weights, rows.score_stride, panels, tokens, IntoFirstCache{ahead});
    };
    // With the last block in this loop, GCC would keep one of the sums in memory.
    const Index full_blocks = rows.length / kBlockTokens;
    for (Index block = 0; block < full_blocks; ++block) add_block(block, kBlockTokens);
    if (rows.length % kBlockTokens) add_block(full_blocks, rows.length % kBlockTokens);
    tile.save_to(mixed, rows.head_stride);
  }
};

}  // namespace
}  // namespace lorakit
