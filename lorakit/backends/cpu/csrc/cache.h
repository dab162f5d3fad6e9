// The paged keys and values of every layer.
#pragma once

#include "memory.h"

namespace lorakit {

// Laid out as [layer][head][keys, values][block], so that the neighbouring blocks of a prompt stream
// from neighbouring addresses. Small pages, because only the start of each such run is ever touched.
class Cache {
 public:
  Cache(int layers, int heads, int head_size, int blocks, Format format)
      : layers(layers),
        heads(heads),
        head_size(head_size),
        blocks(blocks),
        format_(format),
        block_bytes_(round_up(head_size, kPanelWidth) * kBlockTokens * element_bytes(format)),
        memory_(checked_bytes(), Pages::small) {}

  HeadCache head(Index layer, Index head) const {
    char* keys = memory_.data() + (layer * heads + head) * 2 * blocks * block_bytes_;
    return {keys, keys + blocks * block_bytes_, block_bytes_, head_size, format_};
  }

  void discard() { memory_.discard(); }

  const Index layers, heads, head_size, blocks;

 private:
  Index checked_bytes() const {
    require(layers > 0 && heads > 0 && head_size > 0 && blocks > 0, "the sizes of a cache must be positive");
    return checked_product(checked_product(layers, heads), checked_product(2 * blocks, block_bytes_));
  }

  Format format_;
  Index block_bytes_;
  Memory memory_;
};

}  // namespace lorakit
