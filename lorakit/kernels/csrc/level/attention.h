// Attention that reads the paged cache in place.
//
// A query's whole row of scores is made first and then summed in token order. A running softmax would
// save that memory, but its bits would depend on where the prompt was cut into chunks.
#pragma once

#include "rowwise.h"
#include "tiling.h"

namespace lorakit {
namespace {

template <Format format>
constexpr Index kValuePanelBytes = kBlockTokens * kPanelWidth * (format == Format::float32 ? 4 : 2);

template <Format format>
LORAKIT_INLINE void put(char* panel, Index output, Index input, float value) {
  if constexpr (format == Format::float32) {
    reinterpret_cast<float*>(panel)[input * kPanelWidth + output] = value;
  } else {
    const Index place = input / 2 * 2 * kPanelWidth + 2 * output + input % 2;
    reinterpret_cast<std::uint16_t*>(panel)[place] = to_bfloat16(value);
  }
}

// RoPE as transformers applies it: element i turns with element i + pairs.
template <class Write>
LORAKIT_INLINE void rotate(const float* head, Rotation rotation, Index size, Write write) {
  const auto [values, pairs] = rotation;
  for (Index i = 0; i < pairs; ++i) {
    const float cosine = values[i], sine = values[pairs + i];
    write(i, head[i] * cosine - head[pairs + i] * sine);
    write(pairs + i, head[pairs + i] * cosine + head[i] * sine);
  }
  for (Index i = 2 * pairs; i < size; ++i) write(i, head[i]);
}

template <Format format>
void store_as(const HeadCache& cache, const CacheEntry& entry) {
  char* keys = cache.keys + entry.block * cache.block_bytes;
  char* values = cache.values + entry.block * cache.block_bytes;
  const std::size_t size = cache.head_size, offset = entry.offset;
  rotate(entry.key, entry.rotation, size, [&](std::size_t i, float key) { put<format>(keys, offset, i, key); });
  for (std::size_t i = 0; i < size; ++i) {
    put<format>(values + i / kPanelWidth * kValuePanelBytes<format>, i % kPanelWidth, offset, entry.value[i]);
  }
}

// How many vectors of scores go side by side. A row is padded to a multiple of them.
constexpr int kSoftenedTogether = 4;

// Turns the scores from `first` to `end` into unnormalised weights, zeroes the rest, and gives their sum.
float soften(float* scores, Index first, Index end, Index padded) {
  const float lowest = -__builtin_inff();
  const auto higher = [](auto a, auto b) { return a > b ? a : b; };
  for (Index i = 0; i < first; ++i) scores[i] = lowest;
  for (Index i = end; i < padded; ++i) scores[i] = lowest;
  Floats high = splat(lowest), sum{};
  for (Index i = 0; i < padded; i += kSoftenedTogether * kLanes) {
    Floats own = load(scores + i);
    LORAKIT_UNROLL
    for (int vector = 1; vector < kSoftenedTogether; ++vector) own = higher(own, load(scores + i + vector * kLanes));
    high = higher(high, own);
  }
  const float highest = fold(high, higher);
  for (Index i = 0; i < padded; i += kSoftenedTogether * kLanes) {
    Floats weights[kSoftenedTogether];
    LORAKIT_UNROLL
    for (int vector = 0; vector < kSoftenedTogether; ++vector)
      weights[vector] = load(scores + i + vector * kLanes) - highest;
    exponentiate(weights);
    LORAKIT_UNROLL
    for (int vector = 0; vector < kSoftenedTogether; ++vector) {
      save(scores + i + vector * kLanes, weights[vector]);
      sum += weights[vector];
    }
  }
  return lane_sum(sum);
}

// One row for each token and query head. `heads` holds the queries, and later the mixed values.
struct AttentionRows {
  const std::int32_t* blocks;
  Index length;
  float* heads;
  Index head_stride;
  float* scores;
  Index score_stride;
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
  Tile<Rows, Panels> tile;
  for (Index block = 0; block < blocks; ++block) {
    const char* panels[Panels];
    LORAKIT_UNROLL
    for (int index = 0; index < Panels; ++index) panels[index] = values(block) + index * kValuePanelBytes<format>;
    const Index ahead = values(smaller(block + 3, blocks - 1)) - panels[0];
    const float* weights = rows.scores + row * rows.score_stride + block * kBlockTokens;
    const Index tokens = smaller(kBlockTokens, rows.length - block * kBlockTokens);
    tile.template accumulate<format>(weights, rows.score_stride, panels, tokens, IntoFirstCache{ahead});
  }
  tile.save_to(rows.heads + row * rows.head_stride + panel * kPanelWidth, rows.head_stride);
}

template <Format format>
void attend_as(const HeadCache& cache, const Queries& queries, float* scratch) {
  const Index size = cache.head_size, count = queries.tokens * queries.group;
  const auto window_start = [&](Index end) { return queries.window ? end - smaller(end, queries.window) : 0; };
  // Whole blocks are skipped, so that a token keeps its vector lane, and the sums their order.
  const Index skipped = window_start(queries.first_position + 1) / kBlockTokens;
  const Index first_position = queries.first_position - skipped * kBlockTokens;
  const Index length = first_position + 1 + (queries.tokens - 1) * queries.advance, blocks = panels_for(length);
  const Index padded = parts_of(blocks * kBlockTokens, kSoftenedTogether * kLanes) * kSoftenedTogether * kLanes;
  // An odd number of lines between rows keeps them out of each other's cache sets.
  const Index head_stride = panels_for(size) * kPanelWidth, score_stride = padded | kBlockTokens;
  const AttentionRows rows{queries.blocks + skipped,      length,      scratch, head_stride,
                           scratch + count * head_stride, score_stride};
  float* totals = rows.scores + count * score_stride;

  for (Index row = 0; row < count; ++row) {
    const Index token = row / queries.group, head = row % queries.group;
    float* query = rows.heads + row * head_stride;
    const Rotation rotation{queries.rotation.values + token * 2 * queries.rotation.pairs, queries.rotation.pairs};
    rotate(queries.input + token * queries.input_stride + head * size, rotation, size,
           [query, scale = queries.scale](Index i, float value) { query[i] = value * scale; });
  }
  cover(count, blocks, [&]<int Rows, int Panels>(Index row, Index block) {
    score_tile<Rows, Panels, format>(cache, rows, row, block);
  });
  for (Index row = 0; row < count; ++row) {
    const Index end = first_position + 1 + row / queries.group * queries.advance;
    float* scores = rows.scores + row * score_stride;
    if (queries.cap != 0) rescale(scores, 1, queries.cap, blocks * kBlockTokens);
    totals[row] = soften(scores, window_start(end), end, padded);
  }
  cover(count, panels_for(size),
        [&]<int Rows, int Panels>(Index row, Index panel) { mix_tile<Rows, Panels, format>(cache, rows, row, panel); });
  for (Index row = 0; row < count; ++row) {
    float* output = queries.output + row / queries.group * queries.output_stride + row % queries.group * size;
    const float share = 1 / totals[row];
    for (Index i = 0; i < size; ++i) output[i] = rows.heads[row * head_stride + i] * share;
  }
}

void store(const HeadCache& cache, const CacheEntry& entry) {
  if (cache.format == Format::float32) return store_as<Format::float32>(cache, entry);
  store_as<Format::bfloat16>(cache, entry);
}

void attend(const HeadCache& cache, const Queries& queries, float* scratch) {
  if (cache.format == Format::float32) return attend_as<Format::float32>(cache, queries, scratch);
  attend_as<Format::bfloat16>(cache, queries, scratch);
}

}  // namespace
}  // namespace lorakit
