// What both kinds of attention work on.
#pragma once

#include "vector.h"

namespace lorakit {
namespace {

// Integer sums go back to float32 after each run of this many blocks. Rows of scores have room for whole runs.
constexpr Index kRunBlocks = 4;
constexpr Index kRunTokens = kRunBlocks * kBlockTokens;

// Some query rows and a stretch of their past. There is a row for each token and query head.
struct AttentionRows {
  Index count;
  const std::int32_t* blocks;
  Index length;
  float* heads;  // the queries, and later the mixed values
  Index head_stride;
  float* scores;
  Index score_stride;
  bool resumes;  // whether the values of an earlier stretch have been mixed already

  AttentionRows after(Index skipped) const {
    const Index tokens = skipped * kBlockTokens;
    return {count, blocks + skipped, length - tokens, heads, head_stride, scores + tokens, score_stride, skipped > 0};
  }

  // Beyond the last block these give the last, so that looking ahead needs no test.
  const char* keys(const HeadCache& cache, Index block) const {
    return cache.keys + blocks[smaller(block, panels_for(length) - 1)] * cache.key_block_bytes;
  }
  const char* values(const HeadCache& cache, Index block) const {
    return cache.values + blocks[smaller(block, panels_for(length) - 1)] * cache.value_block_bytes;
  }
};

// How many vectors of scores go side by side through the exponential.
constexpr int kSoftenedTogether = 4;
constexpr Index kSoftenedScores = kSoftenedTogether * kLanes;

// Hides the scores outside `first` to `end`, and gives the highest. `width` is a multiple of kSoftenedScores.
float mask_scores(float* scores, Index first, Index end, Index width) {
  const float lowest = -__builtin_inff();
  const auto higher = [](auto a, auto b) { return a > b ? a : b; };
  for (Index i = 0; i < first; ++i) scores[i] = lowest;
  for (Index i = end; i < width; ++i) scores[i] = lowest;
  Floats high = splat(lowest);
  for (Index i = 0; i < width; i += kSoftenedScores) {
    Floats own = load(scores + i);
    LORAKIT_UNROLL
    for (int vector = 1; vector < kSoftenedTogether; ++vector) own = higher(own, load(scores + i + vector * kLanes));
    high = higher(high, own);
  }
  return fold(high, higher);
}

constexpr float kNoSink = -__builtin_inff();

// What a sink adds to the sum of the weights. If that overflows, the result is rightly zero.
LORAKIT_INLINE float sink_weight(float sink, float highest) {
  return sink == kNoSink ? 0 : __builtin_expf(sink - highest);
}

// The softmax's weights, not yet normalised, for kSoftenedScores scores.
LORAKIT_INLINE void weigh(const float* scores, float highest, Floats (&weights)[kSoftenedTogether]) {
  LORAKIT_UNROLL
  for (int vector = 0; vector < kSoftenedTogether; ++vector) weights[vector] = load(scores + vector * kLanes) - highest;
  exponentiate(weights);
}

}  // namespace
}  // namespace lorakit
