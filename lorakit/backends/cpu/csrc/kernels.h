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

// The keys of one block and head are exactly one panel, with the tokens as its outputs.
constexpr Index kBlockTokens = kPanelWidth;

// integers.h has the layout of int12 and int8, and narrow/layout.h that of the formats after them.
enum class Format { float32, bfloat16, int12, int8, codebook, affine4, affine8, float8 };

// What some libraries round a quantised weight to, after they have multiplied it by its scale.
enum class HalfType { none, bfloat16, float16 };

enum class Activation { silu, gelu_tanh, quick_gelu, sigmoid };

struct InputRun;
struct LevelTable;
struct Outlier;

// What a product has more if it is multiplied in integers.
struct IntegerParts {
  Index run_inputs = 0;
  const float* input_factors = nullptr;  // what each input is multiplied by before it is rounded
  const Outlier* outliers = nullptr;     // in the order of their outputs
  const Outlier* outliers_end = nullptr;
  Index first_output = 0;             // of this product, as the outliers count
  const InputRun* rounded = nullptr;  // run r of a row is rounded[r * rounded_stride + row]
  Index rounded_stride = 0;
};

// What a product has more if its weights came quantised.
struct NarrowParts {
  Index header_bytes = 0;
  // In integers.
  int segment_shift = 0;  // group g of a run has the multiplier g >> segment_shift
  const LevelTable* levels = nullptr;
  // In float32.
  Index group_size = 0;
  const float* codebook = nullptr;
  HalfType rounded_to = HalfType::none;
};

// output = input * weights (+ bias), or, if the weights are floats, output += scale * input * weights.
struct Product {
  const float* input;
  Index input_stride;
  Index rows;
  Index depth;
  const char* panels;
  Index panel_bytes;
  Format format;
  const float* bias;  // null, or padded to whole panels
  float* output;
  Index output_stride;
  Index columns;
  bool accumulate;
  float scale;
  IntegerParts integers;
  NarrowParts narrow;
};

// In int16, a block's keys are followed by a line with two bfloat16 scales for each token: its key's and its value's.
enum class CacheFormat { float32, int16 };
constexpr Index kLargestHead = 4096;

// One key/value head of one layer. Its blocks lie in order from `keys` and from `values`.
struct HeadCache {
  char* keys;
  char* values;
  Index key_block_bytes;
  Index value_block_bytes;
  Index head_size;
  CacheFormat format;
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
  Index advance;    // 1 if each token sees one key more than the last, and 0 if all see the same
  Index least_end;  // every token sees the keys before this position, even those after its own
  const std::int32_t* blocks;
  float scale;
  float growth;  // a query is multiplied by 1 + growth * log(1 + position / growth_length)
  Index growth_length;
  const float* sinks;  // null, or for each head of the group a score that has no value
  Index window;        // how many tokens a query sees, its own included, or 0 for all
  float cap;           // on the scores, or 0 for none
  float* output;
  Index output_stride;
};

// Queries of sequences whose first `shared_blocks` blocks are the same, and lie wholly in the past of each.
struct SharedPrefixGroup {
  const Queries* members;
  Index count;
  Index shared_blocks;
};

// For one format of cache.
struct AttentionKernels {
  void (*store)(const HeadCache& cache, const CacheEntry& entry);
  // For each token and query head, `scratch` holds head_size + kAttentionSlack floats, and one for each
  // position of the longest member.
  void (*attend)(const HeadCache& cache, const SharedPrefixGroup& prefix_group, float* scratch);
};

// recurrent/arguments.h has these.
struct ConvolutionTask;
struct ScanTask;

struct RecurrentKernels {
  // `scratch` holds taps * channels floats.
  void (*convolve)(const ConvolutionTask& task, float* scratch);
  // `scratch` holds key_size * kWidestStrip floats.
  void (*scan)(const ScanTask& task, float* scratch);
};

struct Kernels {
  // For each row, `scratch` holds kWidestTile floats.
  void (*multiply)(const Product& product, float* scratch);
  // Writes all of a product's exact narrow panels as float32 panels.
  void (*widen)(const Product& product, float* panels);
  void (*add)(float* row, const float* update, float scale, Index width);
  // row *= scale, and then row = cap * tanh(row / cap) unless cap is 0.
  void (*rescale)(float* row, float scale, float cap, Index width);
  void (*normalize)(const float* row, const float* weight, float epsilon, float* output, Index width);
  void (*layer_norm)(const float* row, const float* weight, const float* bias, float epsilon, float* output,
                     Index width);
  // Without `up`, it gives the activation of `gate` alone.
  void (*activate)(Activation activation, const float* gate, const float* up, float* output, Index width);
  AttentionKernels attention;
  RecurrentKernels recurrent;
};

constexpr Index kWidestTile = 4 * kPanelWidth;
constexpr Index kAttentionSlack = 8 * kPanelWidth;

}  // namespace lorakit
