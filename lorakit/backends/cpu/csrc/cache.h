// The paged keys and values of every layer.
#pragma once

#include "memory.h"

namespace lorakit {

// Laid out as [layer][head][keys, values][block], so that the neighbouring blocks of a prompt stream
// from neighbouring addresses. Small pages, because only the start of each such run is ever touched.
class Cache {
 public:
  Cache(int layers, int heads, int head_size, int blocks, CacheFormat format)
      : layers(layers),
        heads(heads),
        head_size(head_size),
        blocks(blocks),
        format_(format),
        value_block_bytes_(round_up(head_size, kPanelWidth) * kBlockTokens * (has_scales() ? 2 : 4)),
        key_block_bytes_(value_block_bytes_ + (has_scales() ? kLineBytes : 0)),
        memory_(checked_bytes(), Pages::small) {}

  HeadCache head(Index layer, Index head) const {
    char* keys = memory_.data() + (layer * heads + head) * blocks * (key_block_bytes_ + value_block_bytes_);
    return {keys, keys + blocks * key_block_bytes_, key_block_bytes_, value_block_bytes_, head_size, format_};
  }

  void discard() { memory_.discard(); }

  const Index layers, heads, head_size, blocks;

 private:
  bool has_scales() const { return format_ == CacheFormat::int16; }

  Index checked_bytes() const {
    require(layers > 0 && heads > 0 && head_size > 0 && blocks > 0, "the sizes of a cache must be positive");
    require(!has_scales() || head_size <= kLargestHead, "a head of an int16 cache has at most 4,096 elements");
    const Index head_bytes = checked_product(blocks, key_block_bytes_ + value_block_bytes_);
    return checked_product(checked_product(layers, heads), head_bytes);
  }

  CacheFormat format_;
  Index value_block_bytes_;
  Index key_block_bytes_;
  Memory memory_;
};

}  // namespace lorakit
