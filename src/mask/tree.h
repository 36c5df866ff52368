// A tree of draft tokens at the end of the keys. Parents come before their children.
#pragma once

#include <cstdint>

#include "core/portability.h"
#include "core/view.h"

namespace anymask::mask {

/// One batch entry's tree.
struct Nodes {
  const View& parents;
  int batch;
  /// The keys that are nodes. It may begin before key 0.
  Range keys;

  /// A node's parent, both as keys. A root, or a node whose parent is not before it, gives `keys.begin - 1`.
  ANYMASK_HD int parent(int key) const {
    const int64_t node = key - keys.begin, given = parents.index(batch, node);
    return keys.begin + (0 <= given && given < node ? static_cast<int>(given) : -1);
  }

  /// Calls `visit` with a node and with each of its ancestors.
  template <class Visit>
  ANYMASK_HD void climb(int key, Visit visit) const {
    for (; key >= keys.begin; key = parent(key)) visit(key);
  }

  /// Where a key would be if the path to it were all that followed the keys before the tree.
  ANYMASK_HD int position(int key) const {
    if (!keys.contains(key)) return key;
    int position = keys.begin - 1;
    climb(key, [&](int /*ancestor*/) { ++position; });
    return position;
  }
};

/// Hides a node from each node that it is not an ancestor of. `masks::tree` joins it to `causal`.
struct Tree {
  View parents, sizes;
  int batch, nodes;

  bool operator==(const Tree&) const = default;

  ANYMASK_HD int size(int entry) const {
    return sizes ? static_cast<int>(clamp<int64_t>(sizes.index(entry), 0, nodes)) : nodes;
  }

  ANYMASK_HD Nodes of(int entry, int kv_len) const { return {parents, entry, {kv_len - size(entry), kv_len}}; }
};

}  // namespace anymask::mask
