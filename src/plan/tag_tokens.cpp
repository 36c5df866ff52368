// The only step that knows the mask kinds: it writes each term of the mask program.
#include <utility>
#include <vector>

#include "core/for_each.h"
#include "plan/planner.h"
#include "plan/prepare_kinds.h"

namespace anymask::planning {
namespace {

using mask::Token;

/// A token of the outermost sequence, as an inner one knows it.
struct Reached {
  int index, q_len, kv_len;
};

/// The tokens of one index space. The outermost has no arrays, since there each token is itself. A selection needs none
/// of its own either, which saves a launch.
struct Tokens {
  Bands bands;
  int heads;
  Reached* reached = nullptr;  // [batch, queries and then keys]
  mask::Selection selection = {};

  ANYMASK_HD int64_t place(int batch, bool is_key, int index) const {
    return batch * (int64_t{bands.q_len} + bands.kv_len) + (is_key ? bands.q_len : 0) + index;
  }

  ANYMASK_HD Token at(int batch, int head, bool is_key, int index) const {
    const Range rows = bands.rows_of_q(batch);
    const Reached own = reached != nullptr
                            ? reached[place(batch, is_key, index)]
                            : Reached{is_key || index < rows.size() ? index : -1, rows.size(), bands.seqlen_k(batch)};
    const Token token{
        batch, head, heads, own.index, own.q_len, own.kv_len, reached == nullptr && !is_key ? rows.begin : 0};
    if (!selection.kept || token.index < 0) return token;
    return is_key ? selection.key(token) : selection.query(token);
  }
};

template <class How>
struct MapToken {
  using Workers = Team<1>;
  Tokens outer;
  How how;
  Reached* inner;

  ANYMASK_HD void operator()(int64_t place) const {
    const int q_len = outer.bands.q_len, both = q_len + outer.bands.kv_len;
    const auto batch = static_cast<int>(place / both), index = static_cast<int>(place % both);
    const bool is_key = index >= q_len;
    Token token = outer.at(batch, 0, is_key, is_key ? index - q_len : index);
    if (token.index >= 0) token = is_key ? how.key(token) : how.query(token);
    inner[place] = {token.index, token.q_len, token.kv_len};
  }
};

/// Tags 64 queries or 64 keys. Tokens past the end are left out of summaries, because the band hides them.
template <class Kind>
struct TagTokens {
  using Workers = Team<kWarp>;
  Tokens tokens;
  Kind kind;
  TaggedMask program;
  Term term;
  int n;

  ANYMASK_HD void operator()(int64_t index) const {
    if (index == 0 && Workers::leads()) program.term[n] = term;
    const int mask_tiles = program.rows + program.columns;
    const auto mask_head = static_cast<int>(index / mask_tiles), tile = static_cast<int>(index % mask_tiles);
    if constexpr (kMayBeBand<Kind>) {
      if (term.tagged == Term::kBand && tile == 0 && Workers::leads())
        program.band(mask_head, n) = band(mask_head / tokens.heads);
    }
    tile < program.rows ? tag_queries(mask_head, tile) : tag_keys(mask_head, tile - program.rows);
  }

  ANYMASK_HD Band band(int batch) const {
    Bands own{tokens.bands.q_len, tokens.bands.kv_len};
    if constexpr (std::is_same_v<Kind, mask::Window>) own.window = kind;
    if constexpr (std::is_same_v<Kind, mask::Limits>) own.limits = kind;
    return own.of(batch, tokens.bands.rows_of_q(batch).size(), tokens.bands.seqlen_k(batch));
  }

  ANYMASK_HD Token token(int mask_head, bool is_key, int index) const {
    return tokens.at(mask_head / tokens.heads, mask_head % tokens.heads, is_key, index);
  }

  ANYMASK_HD QueryTag tag(int mask_head, int i) const {
    const Token query = i < tokens.bands.q_len ? token(mask_head, false, i) : Token{.index = -1};
    if constexpr (mask::TableKind<Kind>) {
      return {.row = query.index < 0 ? mask::kNoRow : kind.row(query)};
    } else {
      return {.span = query.index < 0 ? mask::Span{} : kind.span(query)};
    }
  }

  ANYMASK_HD void tag_queries(int mask_head, int row) const {
    const int64_t at = program.row_index(mask_head, n, row);
    QuerySummary seen = QuerySummary::of_none();
    int64_t least_row = INT64_MAX, most_row = INT64_MIN;
    for (int i = Workers::rank(); i < kMaskTile; i += Workers::size()) {
      const QueryTag own = tag(mask_head, row * kMaskTile + i);
      if (term.tagged != Term::kBand) program.queries(mask_head, term.tagged, row)[i] = own;
      if (row * kMaskTile + i >= tokens.bands.q_len) continue;
      if constexpr (mask::TableKind<Kind>) {
        least_row = min(least_row, own.row), most_row = max(most_row, own.row);
      } else {
        seen.add(QuerySummary::of(own.span));
      }
    }
    if constexpr (mask::TableKind<Kind>) {
      seen = QuerySummary::of_rows(Workers::min(least_row) == Workers::max(most_row));
    } else {
      seen = seen.over<Workers>();
    }
    if (Workers::leads()) program.query_summaries[at] = seen;
  }

  ANYMASK_HD void tag_keys(int mask_head, int column) const {
    const int64_t at = program.column_index(mask_head, n, column);
    KeySummary summary = KeySummary::of_none();
    uint32_t coordinates[kMaskTile / Workers::size()];
    ANYMASK_UNROLL
    for (int turn = 0; turn < kMaskTile / Workers::size(); ++turn) {
      const int index = column * kMaskTile + turn * Workers::size() + Workers::rank();
      const bool exists = index < tokens.bands.kv_len;
      const Token key = exists ? token(mask_head, true, index) : Token{.index = -1};
      const uint32_t coordinate = key.index >= 0 ? kind.coordinate(key) : mask::kNowhere;
      const bool has_one = coordinate != mask::kNowhere;
      summary.add(
          {coordinate, has_one ? coordinate : 0, has_one || !exists, coordinate == static_cast<uint32_t>(index)});
      coordinates[turn] = coordinate;
    }
    summary = summary.over<Workers>();
    if (Workers::leads()) program.key_summaries[at] = summary;
    ANYMASK_UNROLL
    for (int turn = 0; turn < kMaskTile / Workers::size() && term.tagged != Term::kBand; ++turn)
      program.keys(mask_head, term.tagged, column)
          .set(turn * Workers::size() + Workers::rank(), coordinates[turn], summary);
  }
};

class Tagger {
 public:
  Tagger(Executor& executor, const LoweredMask& lowered, const Layout& layout, const Layout::Parts& parts)
      : executor_(executor),
        plan_(parts.view),
        outermost_{plan_.bands, plan_.heads},
        next_table_(layout.table_bytes > 0 ? parts.tables : nullptr) {
    for (const IndexSpace& space : lowered.spaces) {
      std::visit([&](const auto& how) { enter(space.parent, how); }, space.how);
    }
  }

  void tag(const LoweredTerm& leaf) {
    std::visit([&](const auto& kind) { tag(kind, leaf); }, leaf.kind);
  }

 private:
  const Tokens& tokens(int space) const { return space == IndexSpace::kOutermost ? outermost_ : spaces_[space]; }

  template <class How>
  void enter(int parent, const How& how) {
    if constexpr (std::is_same_v<How, mask::Selection>) {
      if (Tokens inner = tokens(parent); !inner.selection.kept && how.kept) {
        inner.selection = how;
        return spaces_.push_back(inner);
      }
    }
    const int64_t count = outermost_.place(plan_.batch, false, 0);
    auto* reached = executor_.scratch<Reached>(count);
    for_each(executor_, count, MapToken<How>{tokens(parent), how, reached});
    spaces_.push_back({plan_.bands, plan_.heads, reached});
  }

  void tag(const mask::PositionRuns& kind, const LoweredTerm& leaf) { tag(number_documents(executor_, kind), leaf); }

  void tag(const mask::Function& kind, const LoweredTerm& leaf) { tag(tabulate(executor_, kind, leaf.lengths), leaf); }

  /// It takes two terms. The second is joined to the first before the tree's own joins.
  void tag(const mask::Tree& kind, const LoweredTerm& leaf) {
    const Range* subtrees = number_nodes(executor_, kind);
    const auto [negated, joins, ands] = leaf.instruction;
    LoweredTerm half = leaf;
    half.instruction = {negated, 0, 0};
    tag(mask::Ancestry{kind, subtrees, false}, half);
    half.instruction = {negated, static_cast<uint8_t>(joins + 1), static_cast<uint8_t>(ands << 1 | (negated ? 0 : 1))};
    tag(mask::Ancestry{kind, subtrees, true}, half);
  }

  void tag(const mask::Lists& kind, const LoweredTerm& leaf) {
    std::byte* to = next_table_ != nullptr ? take_table(copied_table_bytes(leaf)) : nullptr;
    tag(flag_entries(executor_, kind, static_cast<int>(leaf.lengths.keys), to), leaf);
  }

  std::byte* take_table(int64_t bytes) { return std::exchange(next_table_, next_table_ + bytes); }

  template <class Kind>
  void tag(Kind kind, const LoweredTerm& leaf) {
    Term term{.tagged = is_band(leaf) ? Term::kBand : tagged_terms_++,
              .instruction = leaf.instruction,
              .owned = mask::TableKind<Kind> && next_table_ != nullptr};
    if constexpr (std::is_same_v<Kind, mask::Packed>) kind.entries = locate_entries(executor_, kind.layout, kind.bits);
    if constexpr (std::is_same_v<Kind, mask::Blocks>) {
      if (term.owned) kind = copy_table(executor_, kind, take_table(copied_table_bytes(leaf)));
    }
    if constexpr (mask::TableKind<Kind>) {
      const mask::Table table = kind.table();
      term.table = bits_as<int64_t>(table.data) - (term.owned ? bits_as<int64_t>(plan_.program.storage) : 0);
      term.column_stride = table.column_stride;
      term.element_bits = table.element_bits;
    }
    for_each(executor_, int64_t{plan_.batch} * plan_.heads * (plan_.rows + plan_.columns),
             TagTokens<Kind>{tokens(leaf.space), kind, plan_.program, term, terms_++});
  }

  Executor& executor_;
  const PlanView& plan_;
  Tokens outermost_;
  std::vector<Tokens> spaces_;
  std::byte* next_table_;
  int terms_ = 0, tagged_terms_ = 0;
};

}  // namespace

void tag_tokens(Executor& executor, const LoweredMask& lowered, const Layout& layout, const Layout::Parts& parts) {
  Tagger tagger(executor, lowered, layout, parts);
  for (const LoweredTerm& leaf : lowered.terms) tagger.tag(leaf);
}

}  // namespace anymask::planning
