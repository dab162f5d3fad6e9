// The products of attention in int16, on a cache in that format.
//
// No int32 sum can overflow. A query and a key each have an L2 norm of at most kFullScale, which bounds their
// product. The weights of a run of tokens add up to kFullScale, and no value is larger than that.
#pragma once

#include "attention_rows.h"
#include "head_rounding.h"
#include "rope.h"
#include "tiling.h"

namespace lorakit {
namespace {

// The panels are those of `store_floats`, with two inputs in each word.
void store_integers(const HeadCache& cache, const CacheEntry& entry) {
  char* key_block = cache.keys + entry.block * cache.key_block_bytes;
  auto* keys = reinterpret_cast<std::uint32_t*>(key_block);
  auto* scales = reinterpret_cast<std::uint32_t*>(key_block + cache.key_block_bytes - kLineBytes) + entry.offset;
  auto* values = reinterpret_cast<std::uint16_t*>(cache.values + entry.block * cache.value_block_bytes);
  const Index size = cache.head_size;
  float head[kLargestHead];
  rotate(entry.key, entry.rotation, size, [&](Index i, float key) { head[i] = key; });
  const float key_scale = round_up_to_bfloat16(l2_norm(head, size));
  round_head(head, size, key_scale, head);
  for (Index line = 0; 2 * line < size; ++line)
    keys[line * kPanelWidth + entry.offset] = load<std::uint32_t>(head + line);

  const float value_scale = round_up_to_bfloat16(l2_norm(entry.value, size));
  round_head(entry.value, size, value_scale, head);
  std::uint16_t* line = values + entry.offset / 2 * 2 * kPanelWidth + entry.offset % 2;
  for (Index first = 0; first < size; first += kPanelWidth, line += kBlockTokens * kPanelWidth) {
    const char* rounded = reinterpret_cast<const char*>(head + first / 2);
    for (Index i = 0; i < smaller(kPanelWidth, size - first); ++i) line[2 * i] = load<std::uint16_t>(rounded + 2 * i);
  }

  // Only a key's scale may be NaN. A value's is also multiplied by the zero weights of queries that cannot see it.
  constexpr std::uint32_t kNanKey = 0x7fc0;
  const bool is_finite = __builtin_isfinite(key_scale) && __builtin_isfinite(value_scale);
  *scales = is_finite ? load<std::uint32_t>(&key_scale) >> 16 | load<std::uint32_t>(&value_scale) : kNanKey;
}

template <int Rows, int Panels>
struct HeadTile {
  static constexpr int kVectors = Panels * kPanelVectors;

  Integers sums[Rows][kVectors];

  LORAKIT_INLINE HeadTile() {
    each([&](int row, int vector) { sums[row][vector] = Integers{}; });
  }

  static LORAKIT_INLINE void each(auto body) { Tile<Rows, Panels>::each(body); }

  LORAKIT_INLINE void add_line(const float* pairs, Index stride, auto line_of) {
    each([&](int row, int vector) {
      const Shorts pair = splat_pair(reinterpret_cast<const std::int16_t*>(pairs + row * stride));
      const Shorts line = load<Shorts>(line_of(vector / kPanelVectors) + vector % kPanelVectors * sizeof(Words));
      sums[row][vector] = add_pair_products(sums[row][vector], pair, line);
    });
  }

  LORAKIT_INLINE Floats widened(int row, int vector) const {
    return __builtin_convertvector(sums[row][vector], Floats);
  }
};

struct IntegerAttention {
  // A weight's rounding depends on its run, so runs must begin at the same tokens however a prompt is cut.
  static constexpr Index kAlignedBlocks = kRunBlocks;

  // The integers take the first half of the row, and the factor for its scores goes last.
  static void prepare_query(float* query, Index size, Index stride) {
    const float norm = l2_norm(query, size);
    round_head(query, size, norm, query);
    query[stride - 1] = norm / (kFullScale * kFullScale);
  }

  static void score(const HeadCache& cache, const AttentionRows& rows) {
    cover(rows.count, panels_for(rows.length),
          [&]<int Rows, int Panels>(Index row, Index block) { score_tile<Rows, Panels>(cache, rows, row, block); });
  }

  // Turns one row's scores into weights, and gives what its mixed values must be divided by.
  static float soften(const HeadCache& cache, const AttentionRows& rows, float* scores, Index first, Index end,
                      float sink) {
    const Index width = parts_of(rows.length, kRunTokens) * kRunTokens;
    const float highest = mask_scores(scores, first, end, width);
    Floats sum{};
    float last_sum = 0;
    for (Index run = 0; run < width; run += kRunTokens) {
      Floats run_sum{};
      LORAKIT_UNROLL
      for (Index part = 0; part < kRunTokens; part += kSoftenedScores) {
        Floats weights[kSoftenedTogether];
        weigh(scores + run + part, highest, weights);
        LORAKIT_UNROLL
        for (int vector = 0; vector < kSoftenedTogether; ++vector) {
          const Index token = part + vector * kLanes;
          const char* keys = rows.keys(cache, run / kBlockTokens + token / kBlockTokens);
          const Floats scaled = weights[vector] * second_of_pairs(scales_at(cache, keys, token % kBlockTokens));
          save(scores + run + token, scaled);
          sum += weights[vector];
          run_sum += scaled;
        }
      }
      // Rounding a run waits for its sum, so it is put off until the next run's work can fill the wait.
      if (run) round_run(scores + run - kRunTokens, last_sum);
      last_sum = lane_sum(run_sum);
    }
    round_run(scores + width - kRunTokens, last_sum);
    return (lane_sum(sum) + sink_weight(sink, highest)) * kFullScale;
  }

  // One run at a time, so that its values stay in the first cache for all the rows.
  static void mix(const HeadCache& cache, const AttentionRows& rows) {
    if (!rows.resumes) __builtin_memset(rows.heads, 0, rows.count * rows.head_stride * sizeof(float));
    for (Index block = 0; block * kBlockTokens < rows.length; block += kRunBlocks) {
      cover(rows.count, panels_for(cache.head_size), [&]<int Rows, int Panels>(Index row, Index panel) {
        mix_tile<Rows, Panels>(cache, rows, row, panel, block);
      });
    }
  }

 private:
  static constexpr Index kValuePanelLines = kBlockTokens / 2;

  // The scales of a vector's worth of tokens: the key's in the first half of each word, and the value's in the second.
  static LORAKIT_INLINE Words scales_at(const HeadCache& cache, const char* keys, Index token) {
    return load<Words>(keys + cache.key_block_bytes - kLineBytes + token * sizeof(std::uint32_t));
  }

  // The integers take the first half of the run's place, and what one of them stands for goes last.
  static LORAKIT_INLINE void round_run(float* weights, float sum) {
    const float step = (sum + kLeastScale) * (1 / kFullScale);
    const Floats factor = splat(1 / step);
    LORAKIT_UNROLL
    for (Index i = 0; i < kRunTokens; i += kLanes) save_shorts(as_shorts(weights) + i, load(weights + i) * factor);
    weights[kRunTokens - 1] = step;
  }

  template <int Rows, int Panels>
  __attribute__((noinline)) static void score_tile(const HeadCache& cache, const AttentionRows& rows, Index row,
                                                   Index block) {
    const char* panels[Panels];
    LORAKIT_UNROLL
    for (int index = 0; index < Panels; ++index) panels[index] = rows.keys(cache, block + index);
    const Index stride = rows.head_stride;
    const float* queries = rows.heads + row * stride;
    const Index lines = parts_of(cache.head_size, 2);
    const Index ahead = rows.keys(cache, block + 2 * Panels) - panels[0] + kLineBytes;
    HeadTile<Rows, Panels> tile;
#pragma GCC unroll 2
    for (Index line = 0; line < lines; ++line) {
      const auto line_of = [&](int panel) { return panels[panel] + line * kLineBytes; };
      LORAKIT_UNROLL
      for (int panel = 0; panel < Panels; ++panel) __builtin_prefetch(line_of(panel) + ahead);
      tile.add_line(queries + line, stride, line_of);
    }
    Floats key_scales[tile.kVectors];
    LORAKIT_UNROLL
    for (int vector = 0; vector < tile.kVectors; ++vector)
      key_scales[vector] =
          first_of_pairs(scales_at(cache, panels[vector / kPanelVectors], vector % kPanelVectors * kLanes));
    const Index score_stride = rows.score_stride;
    float* scores = rows.scores + row * score_stride + block * kBlockTokens;
    tile.each([&](int own, int vector) {
      const Floats scaled = tile.widened(own, vector) * queries[(own + 1) * stride - 1] * key_scales[vector];
      save(scores + own * score_stride + vector * kLanes, scaled);
    });
  }

  // The last block is read whole. What lies beyond the last token has a weight of zero, and is a number.
  template <int Rows, int Panels>
  __attribute__((noinline)) static void mix_tile(const HeadCache& cache, const AttentionRows& rows, Index row,
                                                 Index panel, Index first_block) {
    const Index stride = rows.score_stride;
    const float* weights = rows.scores + row * stride + first_block * kBlockTokens;
    const Index blocks = smaller(kRunBlocks, panels_for(rows.length) - first_block);
    const Index start = panel * kValuePanelLines * kLineBytes;
    HeadTile<Rows, Panels> tile;
    for (Index block = 0; block < blocks; ++block) {
      const char* values = rows.values(cache, first_block + block) + start;
      if (row == 0) {
        const char* next_run = rows.values(cache, first_block + block + kRunBlocks) + start;
        LORAKIT_UNROLL
        for (Index line = 0; line < Panels * kValuePanelLines; ++line) __builtin_prefetch(next_run + line * kLineBytes);
      }
#pragma GCC unroll 2
      for (Index line = 0; line < kValuePanelLines; ++line) {
        tile.add_line(weights + block * kValuePanelLines + line, stride,
                      [&](int index) { return values + (index * kValuePanelLines + line) * kLineBytes; });
      }
    }
    const Index head_stride = rows.head_stride;
    float* mixed = rows.heads + row * head_stride + panel * kPanelWidth;
    tile.each([&](int own, int vector) {
      float* total = mixed + own * head_stride + vector * kLanes;
      save(total, multiply_add(tile.widened(own, vector), splat(weights[own * stride + kRunTokens - 1]), load(total)));
    });
  }
};

}  // namespace
}  // namespace lorakit
