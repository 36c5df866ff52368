// Masks say which keys a query sees. Below, `b` and `h` are a batch entry and a head, `i` is a query, `j` is a key,
// and `p = i + Lk - Lq` is the query's position.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "anymask/tensor.h"

namespace anymask {

namespace mask {
struct Node;
}

/// An immutable description that does no work. It refers to its tensors, which must outlive it.
class Mask {
 public:
  /// Everything is visible.
  Mask() = default;
  explicit Mask(std::shared_ptr<const mask::Node> node) : node_(std::move(node)) {}

  /// The mask among some tokens of a sequence of `length`: entry (i, j) is this one's (kept[b, i], kv_kept[b, j]).
  /// `kv_kept` defaults to `kept`.
  Mask select(const Tensor& kept, int64_t length, const OptionalTensor& kv_kept = {}) const;

  /// Null if everything is visible.
  const mask::Node* node() const { return node_.get(); }

 private:
  std::shared_ptr<const mask::Node> node_;
};

Mask operator&(const Mask& a, const Mask& b);
Mask operator|(const Mask& a, const Mask& b);
Mask operator~(const Mask& a);

/// The expression, as in "causal() & documents(int32[1, 4096])".
std::string to_string(const Mask& mask);

// A tensor's batch axis is 1 or B, and may be left out. Its head axis, where it has one, is 1, Hkv or H.
namespace masks {

enum class Align { kBottomRight, kTopLeft };

/// j <= p; or j <= i, if aligned to the top left.
Mask causal(Align align = Align::kBottomRight);
/// p - size < j <= p
Mask sliding_window(int64_t size);
/// p - left <= j <= p + right. An absent side is unbounded.
Mask window(std::optional<int64_t> left, std::optional<int64_t> right);
/// j / size == p / size
Mask chunked(int64_t size);
/// j < n
Mask prefix(int64_t n);
/// j < n[b]
Mask prefix(const Tensor& n);
/// j < kv_lengths[b] and i < q_lengths[b]
Mask padding(const Tensor& kv_lengths, const OptionalTensor& q_lengths = {});
/// valid[b, j]
Mask keys(const Tensor& valid);
/// ids[b, i] == kv_ids[b, j] >= 0. Without `kv_ids`, `ids` covers the keys and the queries are its last Lq.
Mask documents(const Tensor& ids, const OptionalTensor& kv_ids = {});
/// Documents, of which one starts at each position that is not the last one plus 1.
Mask documents_from_positions(const Tensor& position_ids);
/// Both lie in one segment, where `each`, a mask without tensors, holds with that segment's own Lq and Lk.
Mask ragged(const Tensor& q_offsets, const OptionalTensor& kv_offsets = {}, const Mask& each = {});
/// starts[b, h, i, n] <= j < ends[b, h, i, n] for some n
Mask intervals(const Tensor& starts, const Tensor& ends);
/// grid[b, h, i / q_size, j / kv_size]; `grid` has rank 2 or 4.
Mask blocks(const Tensor& grid, int64_t q_size, int64_t kv_size);
/// j / kv_size is among chosen[b, h, i / q_size, :]; `chosen` has rank 4, or 3 without the heads. Each list is a set:
/// its order is free, a repeat counts once, and an entry below 0 or past the keys is ignored.
Mask indices(const Tensor& chosen, int64_t q_size = 1, int64_t kv_size = 1);

/// On a row-major grid of 1 to 3 axes, i and j are within `radius` along each axis.
Mask neighborhood(const std::vector<int64_t>& shape, const std::vector<int64_t>& radius);
/// NATTEN's window on such a grid. Each argument has one value for each axis; if it is empty, they are 1 or false.
/// Along an axis, tokens with the same remainder by `dilation` form a line. Each `stride` of those share the
/// `kernel_size` tokens around their middle one, shifted to lie inside the line. A causal window ends at their last, is
/// cut at the line's start, and shows no token what comes after it.
Mask natten(const std::vector<int64_t>& shape, const std::vector<int64_t>& kernel_size,
            const std::vector<int64_t>& stride = {}, const std::vector<int64_t>& dilation = {},
            const std::vector<bool>& causal = {});
/// i or j is among the first `before` or the last `after` tokens, or `inner` holds among the tokens between. Lq == Lk.
Mask with_global_tokens(const Mask& inner, int64_t before = 0, int64_t after = 0);
/// The last sizes[b] keys, by default as many as `parents` [B, nodes] has, are the nodes of a tree. A root's parent is
/// -1, and any other's comes before it. A node sees the keys before the tree, its ancestors and itself; other queries
/// are causal. In a mask that has a tree, windows and chunks measure a node by its depth.
Mask tree(const Tensor& parents, const OptionalTensor& sizes = {});
/// visible[i, j], or visible[b, h, i, j] with broadcasting.
Mask dense(const Tensor& visible);
/// Bit j % 8 of the uint8 bits[b, h, i, j / 8].
Mask bit_rows(const Tensor& bits);

using Predicate = std::function<bool(int batch, int head, int query, int key)>;

/// f(b, h, i, j), for the first `batch` entries and `heads` heads; a count of 1 serves them all. Planning calls `f`
/// for every pair, from several host threads, so it cannot be captured in a CUDA graph.
Mask from_function(Predicate f, int64_t batch = 1, int64_t heads = 1);

}  // namespace masks
}  // namespace anymask
