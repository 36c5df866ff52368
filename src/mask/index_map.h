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
    const int64_t index = indices.index(token.batch, token.row());
    token.index = 0 <= index && index < length ? static_cast<int>(index) : -1;
    token.q_len = token.kv_len = length, token.origin = 0;
    return token;
  }
};

/// Each segment as a sequence of its own.
struct WithinSegments {
  Segments segments;

  ANYMASK_HD Token query(Token token) const { return enter(token, false); }
  ANYMASK_HD Token key(Token token) const { return enter(token, true); }

 private:
  ANYMASK_HD Token enter(Token token, bool is_key) const {
    const int segment = segments.find(is_key ? segments.kv_offsets : segments.q_offsets, token);
    if (segment < 0) return {token.batch, token.head, token.heads, -1, token.q_len, token.kv_len};
    const Range queries = Segments::tokens(segments.q_offsets, token.batch, segment, token.q_len);
    const Range keys = Segments::tokens(segments.kv_offsets, token.batch, segment, token.kv_len);
    const int index = token.index - (is_key ? keys.begin : queries.begin);
    return {token.batch, token.head, token.heads, index, queries.size(), keys.size()};
  }
};

/// The tokens that are not global.
struct BetweenGlobals {
  GlobalTokens globals;

  ANYMASK_HD Token query(Token token) const { return enter(token, token.q_len); }
  ANYMASK_HD Token key(Token token) const { return enter(token, token.kv_len); }

  /// How many there are among so many tokens.
  ANYMASK_HD int count(int64_t length) const {
    return static_cast<int>(max<int64_t>(length - globals.before - globals.after, 0));
  }

 private:
  ANYMASK_HD Token enter(Token token, int length) const {
    const int index = globals.has(token.index, length) ? -1 : token.index - globals.before;
    return {token.batch, token.head, token.heads, index, count(token.q_len), count(token.kv_len)};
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

using IndexMap = std::variant<Selection, WithinSegments, BetweenGlobals, ByDepth, Permuted>;

}  // namespace anymask::mask
