// Index maps, by which a mask is read in another sequence. Each turns a token into the one that the inner mask is asked
// about, or gives it the index -1 if there is none.
#pragma once

#include <variant>

#include "core/portability.h"
#include "core/view.h"
#include "mask/kinds.h"
#include "mask/token_permutation.h"

namespace anymask::mask {

/// Some tokens of a longer sequence.
struct Selection {
  View kept, kv_kept;
  int length;

  ANYMASK_HD Token query(Token token) const { return pick(kept, token); }
  ANYMASK_HD Token key(Token token) const { return pick(kv_kept, token); }

 private:
  ANYMASK_HD Token pick(const View& indices, Token token) const {
    const int64_t index = indices.index(token.batch, token.index);
    token.index = 0 <= index && index < length ? static_cast<int>(index) : -1;
    token.q_len = token.kv_len = length;
    return token;
  }
};

/// Each segment as a sequence of its own.
struct WithinSegments {
  Segments segments;

  ANYMASK_HD Token query(Token token) const {
    const int segment = segments.find(segments.q_offsets, token);
    if (segment < 0) return nowhere(token);
    const Range queries = Segments::tokens(segments.q_offsets, token.batch, segment, token.q_len);
    token.kv_len = Segments::tokens(segments.kv_offsets, token.batch, segment, token.kv_len).size();
    token.q_len = queries.size();
    token.index -= queries.begin;
    return token;
  }

  ANYMASK_HD Token key(Token token) const {
    const int segment = segments.find(segments.kv_offsets, token);
    if (segment < 0) return nowhere(token);
    token.index -= Segments::tokens(segments.kv_offsets, token.batch, segment, token.index).begin;
    return token;
  }

 private:
  ANYMASK_HD static Token nowhere(Token token) {
    token.index = -1;
    return token;
  }
};

/// Each node of a tree at the position that its depth gives it.
struct ByDepth {
  Tree tree;

  ANYMASK_HD Token query(Token token) const {
    const Nodes nodes = tree.of(token.batch, token.kv_len);
    return nodes.keys.contains(token.position()) ? token.moved_to(nodes.position(token.position())) : token;
  }

  ANYMASK_HD Token key(Token token) const {
    return token.moved_to(tree.of(token.batch, token.kv_len).position(token.index));
  }
};

/// A grid, square by square.
struct Permuted {
  TokenPermutation permutation;

  ANYMASK_HD Token query(Token token) const { return token.moved_to(permutation.token(token.index)); }
  ANYMASK_HD Token key(Token token) const { return query(token); }
};

using IndexMap = std::variant<Selection, WithinSegments, ByDepth, Permuted>;

}  // namespace anymask::mask
