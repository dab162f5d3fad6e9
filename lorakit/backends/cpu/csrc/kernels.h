// What each instruction level provides. Only plain structs live here: an inline function would be
// compiled once for each level, and the linker could keep a copy that this processor cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lorakit {

using Index = std::ptrdiff_t;

// Weights, keys and values are all stored as panels. A panel holds 16 outputs, as a run of 64-byte
// lines: one float32 input of each output, or two neighbouring bfloat16 inputs of each.
constexpr Index kPanelWidth = 16;
constexpr Index kLineBytes = 64;

// An int8 panel is a run of sections. Each has a line with two bfloat16 scales for each output, and then
// two groups of inputs that share a scale. An input is 16 bytes, one for each output.
constexpr Index kGroupInputs = 32;
constexpr Index kGroupBytes = kGroupInputs * kPanelWidth;
constexpr Index kSectionBytes = kLineBytes + 2 * kGroupBytes;

// The keys of one block and head are exactly one panel, with the tokens as its outputs.
constexpr Index kBlockTokens = kPanelWidth;

enum class Format { float32, bfloat16, int8 };

enum class Activation { silu, gelu_tanh };

// output = input * weights (+ bias), or output += scale * input * weights.
struct Product {
  const float* input;
  Index input_stride;
  Index rows;
  Index depth;
  const char* panels;
  Index panel_bytes;
  Format format;
  const float* bias;  // may be null
  float* output;
  Index output_stride;
  Index columns;
  bool accumulate;
  float scale;
  bool is_input_paired = false;  // by `round_to_pairs`
};

// One key/value head of one layer. Block b starts b * block_bytes into `keys` and `values`.
struct HeadCache {
  char* keys;
  char* values;
  Index block_bytes;
  Index head_size;
  Format format;
};

// RoPE turns the first 2 * pairs elements of a head. A token has `pairs` cosines, then as many sines.
struct Rotation {
  const float* values;
  Index pairs;
};

// One token's key and value, on their way into the cache.
struct CacheEntry {
  const float* key;
  const float* value;
  Rotation rotation;
  Index block;
  Index offset;
};

// Neighbouring tokens of one sequence, with the `group` query heads that share a key/value head.
struct Queries {
  const float* input;
  Index input_stride;
  Rotation rotation;  // of the first token. The others follow it
  Index tokens;
  Index group;
  Index first_position;
  Index advance;  // 1 if each token sees one key more than the last, and 0 if all see the same
  const std::int32_t* blocks;
  float scale;
  Index window;  // how many tokens a query sees, its own included, or 0 for all
  float cap;     // on the scores, or 0 for none
  float* output;
  Index output_stride;
};

// Queries of sequences whose first `shared_blocks` blocks are the same, and lie wholly in the past of each.
struct SharedPrefixGroup {
  const Queries* members;
  Index count;
  Index shared_blocks;
};

struct Kernels {
  // For each row, `scratch` holds kWidestTile floats, and `depth` more, rounded up to a whole line.
  void (*multiply)(const Product& product, float* scratch);
  // What `multiply` would do to its input for bfloat16 weights, or null if nothing. It writes whole half lines.
  void (*round_to_pairs)(const float* row, float* target, Index width);
  void (*add)(float* row, const float* update, float scale, Index width);
  // row *= scale, and then row = cap * tanh(row / cap) unless cap is 0.
  void (*rescale)(float* row, float scale, float cap, Index width);
  void (*normalize)(const float* row, const float* weight, float epsilon, float* output, Index width);
  void (*activate)(Activation activation, const float* gate, const float* up, float* output, Index width);
  void (*store)(const HeadCache& cache, const CacheEntry& entry);
  // For each token and query head, `scratch` holds head_size + kAttentionSlack floats, and one for each
  // position of the longest member.
  void (*attend)(const HeadCache& cache, const SharedPrefixGroup& prefix_group, float* scratch);
};

constexpr Index kWidestTile = 4 * kPanelWidth;
constexpr Index kAttentionSlack = 8 * kPanelWidth;

extern const Kernels portable_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;
extern const Kernels avx512bf16_kernels;

}  // namespace lorakit
