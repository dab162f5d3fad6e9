// One forward pass. Like a GPU stream, it checks and queues each operation at once, and computes only
// when a result is read. So the GIL is released once a step, and the threads wake once.
#pragma once

#include <optional>

#include "cache.h"
#include "team.h"
#include "weights.h"
#include "workspace.h"

namespace lorakit {

// Neighbouring rows that continue one sequence.
struct Span {
  Index rows;
  Index first_position;
  std::vector<std::int32_t> blocks;
  std::shared_ptr<const Adapter> adapter;  // null for the base model
};

// Neighbouring rows on one adapter.
struct Group {
  Index first_row;
  Index rows;
  std::shared_ptr<const Adapter> adapter;
};

// A float32 [count, width] activation.
struct Rows {
  std::shared_ptr<Workspace> workspace;
  std::shared_ptr<Memory> buffer;
  std::shared_ptr<const std::vector<Group>> groups;
  Index count;
  Index width;
  Index stride;

  float* data() const { return reinterpret_cast<float*>(buffer->data()); }
};

struct Rope {
  std::vector<float> frequencies;
  float amplitude;
};

class Pass {
 public:
  Pass(std::shared_ptr<Workspace> workspace, std::shared_ptr<Cache> cache, std::vector<Span> spans);

  Rows embed(std::shared_ptr<const Matrix> table, std::vector<std::int32_t> token_ids);
  Rows linear(const Rows& input, std::shared_ptr<const Matrix> matrix, Index site);
  // Adds `update` to `hidden` in place, and gives the normalised sum.
  Rows add_norm(const Rows& hidden, const std::optional<Rows>& update, std::shared_ptr<const Norm> norm);
  // Takes fused queries, keys and values, and writes the last two to the cache.
  Rows attention(const Rows& input, Index layer, std::shared_ptr<const Rope> rope, float scale);
  Rows gated_activation(const Rows& input);
  Rows select(const Rows& input, std::vector<std::int32_t> rows);

  // Empties the queue into a function that touches nothing else, and so is safe without the GIL.
  std::function<void()> take_work();

 private:
  struct Token {
    Index position;
    const std::int32_t* blocks;
  };

  Rows allocate(std::shared_ptr<const std::vector<Group>> groups, Index count, Index width);
  void require_own(const Rows& rows) const;
  void queue_rows(Index rows, std::function<void(Index row)> run);
  void queue_products(const std::vector<Product>& products);
  const float* rotations(const std::shared_ptr<const Rope>& rope);
  void queue_store(const Rows& input, Index layer, const float* rotations);

  std::shared_ptr<Workspace> workspace_;
  std::shared_ptr<Cache> cache_;
  std::vector<Span> spans_;
  std::vector<Token> tokens_;
  std::shared_ptr<const std::vector<Group>> groups_;
  std::vector<std::pair<std::shared_ptr<const Rope>, std::shared_ptr<Memory>>> rotations_;
  std::vector<std::shared_ptr<const void>> kept_;  // what queued operations point into
  std::vector<Phase> phases_;
  Index scratch_floats_ = 0;
};

}  // namespace lorakit
