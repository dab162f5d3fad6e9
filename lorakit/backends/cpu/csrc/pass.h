// One forward pass. Like a GPU stream, it checks and queues each operation at once, and computes
// later. So the GIL is released once a step, and the threads wake once.
#pragma once

#include <optional>

#include "adapter.h"
#include "cache.h"
#include "recurrent/recurrence.h"
#include "recurrent/state.h"
#include "team.h"
#include "workspace.h"

namespace lorakit {

constexpr Index kRotaryAxes = 3;
constexpr std::int32_t kNoBlock = -1;

// The keys and values from `first` to `end` of a cache whose blocks are in order.
struct ImageView {
  std::shared_ptr<Cache> cache;
  Index first;
  Index end;
};

// Neighbouring rows that continue one sequence.
struct Span {
  Index rows;
  Index first_position;
  std::vector<std::int32_t> blocks;
  std::vector<std::int32_t> window_blocks;  // for layers with a window. Those that it has left may be kNoBlock
  std::vector<Term> terms;
  bool long_rope;
  std::vector<std::int32_t> rotary;  // kRotaryAxes positions for each row, or none if they are the cache's
  std::optional<ImageView> image;
  bool bidirectional;      // whether each row sees the later ones too, in a layer that looks ahead
  Index forgotten_blocks;  // how many of `window_blocks` are gone. The pass works it out

  const std::vector<std::int32_t>& blocks_for(Index window) const { return window ? window_blocks : blocks; }
};

// Neighbouring rows with the same terms.
struct Group {
  Index first_row;
  Index rows;
  std::vector<Term> terms;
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

// One term's update of one group's rows at a site.
struct GroupUpdate {
  Index first_row;
  Index rows;
  const Update* update;
  float weight;
  Index order;  // among the group's updates
};

std::vector<GroupUpdate> updates_at(const Rows& rows, Index site);
// For each row, the weight of a norm: its adapter's at `site`, or else `weight`.
std::vector<const float*> norm_weights(const Rows& rows, const std::vector<float>& weight, Index site);

// The tasks of one attention: each is a run of `queries`.
struct AttentionPlan {
  struct Task {
    HeadCache cache;
    Index first;
    Index count;
    Index shared_blocks;
  };

  std::vector<Queries> queries;
  std::vector<Task> tasks;
};

// Neighbouring rows of a span that attend. Readers are in an order that puts those with a common prefix side by side.
struct Reader {
  const Span* span;
  Index first_row;    // among the queries
  Index first_token;  // among the pass's rows
  Index rows;
  Index shared_blocks;  // with the one before it, in the past of both
};

class Experts;
class Mixture;

class Pass {
 public:
  // A pass without a cache can do all but attention. Layers with a window use `window_cache`.
  Pass(std::shared_ptr<Workspace> workspace, std::shared_ptr<Cache> cache, std::vector<Span> spans,
       std::shared_ptr<Cache> window_cache);

  // A row for each of the pass's, to be filled by `overwrite`.
  Rows blank(Index width) { return allocate(groups_, std::ssize(tokens_), width); }
  // Copies row-major `values` over `count` rows. `owner` keeps them alive until then.
  void overwrite(const Rows& rows, Index first_row, Index count, const float* values,
                 std::shared_ptr<const void> owner);
  Rows embed(std::shared_ptr<const Matrix> table, std::vector<std::int32_t> token_ids, Index site);
  Rows linear(const Rows& input, std::shared_ptr<const Matrix> matrix, Index site);
  // Adds scale * update to `hidden` in place, and gives the normalised sum.
  Rows add_norm(const Rows& hidden, const std::optional<Rows>& update, float scale, std::shared_ptr<const Norm> norm,
                Index site);
  // In place, on `heads` runs of the norm's width from `first_head` on.
  void normalize(const Rows& rows, std::shared_ptr<const Norm> norm, Index site, Index first_head, Index heads);
  void rescale(const Rows& rows, float scale, float cap);
  // A factor of zero clears its row, whatever that holds.
  void scale_rows(const Rows& rows, std::vector<float> factors);
  // Takes fused queries, keys and values, and writes the last two to the cache.
  Rows attention(const Rows& input, Index layer, std::shared_ptr<const AttentionStyle> style,
                 std::shared_ptr<const Sinks> sinks);
  // Takes the queries of the pass's rows at `indices`. It reads what `attention` wrote for the layer, and writes
  // nothing.
  Rows shared_attention(const Rows& input, const std::vector<std::int32_t>& indices, Index layer,
                        std::shared_ptr<const AttentionStyle> style);
  // The same for an encoder: without RoPE, and each row sees all of its span. It uses the cache's first layer.
  Rows bidirectional_attention(const Rows& input, float scale);
  // Only writes fused keys and values to the cache, without RoPE.
  void store(const Rows& input, Index layer);
  // Takes queries, for their span's image. The rows of a span without one are left undefined.
  Rows cross_attention(const Rows& input, Index layer, float scale);
  // Gives the pass what `recur` needs: the state, and each span's slots of it.
  void use_state(std::shared_ptr<State> state, std::vector<StateSlots> slots);
  // A recurrent layer, between its projections.
  Rows recur(const Rows& input, Index layer, std::shared_ptr<const Recurrence> recurrence);
  Rows gated_activation(const Rows& input, Activation activation);
  // The weighted sum of the experts that each row's logits choose, plus `shared` times the sigmoid of its gate.
  Rows experts(const Rows& input, const Rows& logits, std::shared_ptr<const Experts> experts, Index first_site,
               const std::optional<Rows>& shared, const std::optional<Rows>& shared_gate);
  void activate(const Rows& rows, Activation activation);
  void add(const Rows& rows, const Rows& other, float scale);
  // Multiplies in place by the activation of `gates`. If those are fewer, each covers a run of neighbours.
  void gate(const Rows& rows, const Rows& gates, Activation activation);
  // Copies runs of columns side by side. Each is a first column and a count.
  Rows columns(const Rows& input, std::vector<std::pair<Index, Index>> ranges);
  Rows select(const Rows& input, std::vector<std::int32_t> rows);

  // Computes all that is queued, and all that `queue_more` adds while the other threads already work.
  // The work touches nothing of Python's, so `queue_more` may end by releasing the GIL.
  void compute(const std::function<void()>& queue_more);
  bool has_work() const { return !phases_.is_empty(); }

 private:
  struct Token {
    Index position;
    const Span* span;
  };

  Rows allocate(std::shared_ptr<const std::vector<Group>> groups, Index count, Index width);
  void require_own(const Rows& rows) const;
  void queue_phase(Index tasks, Index scratch_floats, std::function<void(Index task, float* scratch)> run);
  void queue_rows(Index rows, std::function<void(Index row)> run);
  void queue_products(const std::vector<Product>& products);
  Rows reorder(const Rows& input, std::span<const std::int32_t> order);
  std::shared_ptr<Memory> round_ahead(Product& product);
  void queue_replacement(const GroupUpdate& use, const Rows& values, const Rows& output);
  void queue_ups(const std::vector<GroupUpdate>& uses, const std::vector<Rows>& ranks, const Rows& output);
  void queue_gains(const std::vector<GroupUpdate>& uses, const Rows& output);
  void queue_whole_jobs(const Mixture& work);
  void queue_shared_jobs(const Mixture& work, Index slots);
  const float* rotations(const std::shared_ptr<const AttentionStyle>& style);
  const std::vector<Reader>& readers();
  void order_by_prefix(std::vector<Reader>& readers) const;
  const Cache& require_cache(Index layer, Index window) const;
  const Cache& require_style(Index layer, const AttentionStyle& style) const;
  void require_every_row(const Rows& input) const;
  AttentionPlan plan_attention(const Rows& input, const Rows& output, const std::vector<Reader>& readers, Index layer,
                               const std::shared_ptr<const AttentionStyle>& style, const Sinks* sinks);
  void queue_store(const Rows& input, Index layer, Index window, Rotation rotation);
  void queue_attention(AttentionPlan plan);
  Rows queue_convolution(const Rows& input, Index layer, const Recurrence& recurrence);
  void queue_unit_lengths(const Rows& convolved, const Recurrence& recurrence);
  Rows queue_scan(const Rows& input, const Rows& convolved, Index layer, const Recurrence& recurrence);
  void queue_gated_norm(const Rows& output, const Rows& input, const Recurrence& recurrence);

  std::shared_ptr<Workspace> workspace_;
  std::shared_ptr<Cache> cache_;
  std::shared_ptr<Cache> window_cache_;
  std::shared_ptr<State> state_;
  std::vector<Span> spans_;
  std::vector<RecurrentSpan> recurrent_spans_;  // the longest first, so that the threads end together
  std::vector<Token> tokens_;
  std::vector<Reader> readers_;
  std::shared_ptr<const std::vector<Group>> groups_;
  std::vector<std::pair<std::shared_ptr<const AttentionStyle>, std::shared_ptr<Memory>>> rotations_;
  std::vector<std::shared_ptr<const void>> kept_;  // what queued operations point into
  PhaseQueue phases_;
  float* scratch_ = nullptr;
  Index scratch_floats_ = 0;  // for each thread
};

}  // namespace lorakit
