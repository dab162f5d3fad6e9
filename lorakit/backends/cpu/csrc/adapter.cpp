#include "adapter.h"

#include <algorithm>
#include <functional>

namespace lorakit {
namespace {

Index most_bytes(const UpdateSource& source) {
  Index bytes = source.replacement ? source.replacement->rows.packed_bytes() : 0;
  for (const LoraSource& pair : source.pairs) bytes += pair.down.packed_bytes() + pair.up.packed_bytes();
  return bytes;
}

Lora pack_lora(Arena& arena, const std::vector<LoraSource>& sources) {
  std::vector<MatrixSource> downs;
  for (const LoraSource& source : sources) downs.push_back(source.down);
  Lora lora{Matrix(arena, downs), {}};
  Index first_rank = 0, free_output = 0;
  for (const LoraSource& source : sources) {
    require(source.first_output >= free_output && source.first_output <= INT32_MAX,
            "the modules of a projection must be in order, and must not overlap");
    lora.ups.push_back({Matrix(arena, {source.up}), first_rank, source.first_output, source.scale});
    first_rank += source.up.inputs;
    free_output = source.first_output + source.up.outputs;
  }
  return lora;
}

Replacement pack_replacement(Arena& arena, const ReplacementSource& source) {
  const auto& indices = source.indices;
  Matrix rows(arena, {source.rows}, source.bias);
  require(std::ssize(indices) == rows.outputs() && indices[0] >= 0 &&
              std::adjacent_find(indices.begin(), indices.end(), std::greater_equal<>()) == indices.end(),
          "replaced rows need one index each, in ascending order");
  return {indices, std::move(rows)};
}

Index bytes_of(const Update& update) {
  Index bytes = sizeof(float) * (update.gain.size() + update.shift.size() + update.norm.size());
  if (update.replacement) bytes += update.replacement->rows.bytes();
  if (update.lora) {
    bytes += update.lora->down.bytes();
    for (const LoraUp& up : update.lora->ups) bytes += up.matrix.bytes();
  }
  return bytes;
}

UpdateShape shape_of(Index site, const Update& update) {
  UpdateShape shape{.site = site, .outputs = std::ssize(update.gain)};
  const auto take = [&](const Matrix& projection, Index outputs) {
    shape.inputs = shape.fits(projection.inputs(), shape.outputs) ? projection.inputs() : -1;
    shape.outputs = std::max(shape.outputs, outputs);
    shape.widest = std::max(shape.widest, projection.outputs());
  };
  if (update.replacement) take(update.replacement->rows, update.replacement->indices.back() + Index{1});
  if (const auto& lora = update.lora) {
    take(lora->down, lora->ups.back().first_output + lora->ups.back().matrix.outputs());
    if (lora->down.outputs() != lora->rank()) shape.inputs = -1;
  }
  return shape;
}

}  // namespace

Product LoraUp::product(const float* ranks, Index ranks_stride, Index rows, float* output, Index output_stride,
                        float weight) const {
  Product product = matrix.product(ranks + first_rank, ranks_stride, rows, output + first_output, output_stride);
  product.accumulate = true;
  product.scale = scale * weight;
  return product;
}

void Replacement::scatter(const float* values, float* output) const {
  for (std::size_t i = 0; i < indices.size(); ++i) output[indices[i]] = values[i];
}

void Update::apply_gain(float* output) const {
  for (std::size_t i = 0; i < gain.size(); ++i) output[i] = output[i] * gain[i] + shift[i];
}

Adapter::Adapter(const std::vector<UpdateSource>& sources) {
  Index arena_bytes = 0;
  for (const UpdateSource& source : sources) arena_bytes += most_bytes(source);
  Arena arena(arena_bytes);
  for (const UpdateSource& source : sources) {
    require(source.gain.size() == source.shift.size(), "the gain and the shift differ in length");
    Update update{{}, {}, source.gain, source.shift, source.norm};
    if (source.replacement) update.replacement = pack_replacement(arena, *source.replacement);
    if (!source.pairs.empty()) update.lora = pack_lora(arena, source.pairs);
    bytes_ += bytes_of(update);
    shapes_.push_back(shape_of(source.site, update));
    require(sites_.emplace(source.site, std::move(update)).second, "a site is given twice");
  }
  std::ranges::sort(shapes_, {}, &UpdateShape::site);
}

std::span<const UpdateShape> Adapter::shapes(Index first_site, Index count) const {
  const auto from = [this](Index site) { return std::ranges::lower_bound(shapes_, site, {}, &UpdateShape::site); };
  return {from(first_site), from(first_site + count)};
}

const Update* Adapter::find(Index site) const {
  const auto entry = sites_.find(site);
  return entry == sites_.end() ? nullptr : &entry->second;
}

}  // namespace lorakit
