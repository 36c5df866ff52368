// The only step that knows the mask kinds: it writes each term of the formula.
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

/// The tokens of one frame. The outermost has no arrays, since there each token is itself. A selection needs none of
/// its own either, which saves a launch.
struct Tokens {
  Bands bands;
  int heads;
  Reached* reached = nullptr;  // [batch, queries and then keys]
  mask::Selection selection = {};

  ANYMASK_HD int64_t place(int batch, bool is_key, int index) const {
    return batch * (int64_t{bands.q_len} + bands.kv_len) + (is_key ? bands.q_len : 0) + index;
  }

  ANYMASK_HD Token at(int batch, int head, bool is_key, int index) const {
    const Reached own =
        reached == nullptr ? Reached{index, bands.q_len, bands.filled(batch)} : reached[place(batch, is_key, index)];
    const Token token{batch, head, heads, own.index, own.q_len, own.kv_len};
    if (!selection.kept || token.index < 0) return token;
    return is_key ? selection.key(token) : selection.query(token);
  }
};

template <class How>
struct ReindexToken {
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
struct TagCell {
  using Workers = Team<kWarp>;
  Tokens tokens;
  Kind kind;
  Formula formula;
  Term term;
  int n;

  ANYMASK_HD void operator()(int64_t index) const {
    if (index == 0 && Workers::leads()) formula.term[n] = term;
    const int cells = formula.rows + formula.columns;
    const auto plane = static_cast<int>(index / cells), cell = static_cast<int>(index % cells);
    cell < formula.rows ? tag_queries(plane, cell) : tag_keys(plane, cell - formula.rows);
  }

  ANYMASK_HD Token token(int plane, bool is_key, int index) const {
    return tokens.at(plane / tokens.heads, plane % tokens.heads, is_key, index);
  }

  ANYMASK_HD QueryTag tag(int plane, int i) const {
    const Token query = i < tokens.bands.q_len ? token(plane, false, i) : Token{0, 0, 1, -1, 0, 0};
    if constexpr (mask::TableKind<Kind>) {
      return {.row = query.index < 0 ? mask::kNoRow : kind.row(query)};
    } else {
      return {.span = query.index < 0 ? mask::Span{} : kind.span(query)};
    }
  }

  ANYMASK_HD void tag_queries(int plane, int row) const {
    const int64_t at = formula.row_index(plane, n, row);
    QuerySummary seen{mask::kNowhere, 0, 0, mask::kNowhere};
    int64_t least_row = INT64_MAX, most_row = INT64_MIN;
    for (int i = Workers::rank(); i < kCell; i += Workers::size()) {
      const QueryTag own = formula.query_tags[at * kCell + i] = tag(plane, row * kCell + i);
      if (row * kCell + i >= tokens.bands.q_len) continue;
      if constexpr (mask::TableKind<Kind>) {
        least_row = lesser(least_row, own.row), most_row = greater(most_row, own.row);
      } else {
        const uint32_t begin = own.span.first, end = begin + own.span.count;
        seen.all_begin = greater(seen.all_begin, begin), seen.all_end = lesser(seen.all_end, end);
        if (begin < end) seen.some_begin = lesser(seen.some_begin, begin), seen.some_end = greater(seen.some_end, end);
      }
    }
    if constexpr (mask::TableKind<Kind>) {
      seen = QuerySummary::of_rows(Workers::least(least_row) == Workers::most(most_row));
    } else {
      seen = {Workers::least(seen.some_begin), Workers::most(seen.some_end), Workers::most(seen.all_begin),
              Workers::least(seen.all_end)};
    }
    if (Workers::leads()) formula.query_summaries[at] = seen;
  }

  ANYMASK_HD void tag_keys(int plane, int column) const {
    const int64_t at = formula.column_index(plane, n, column);
    uint32_t least = mask::kNowhere, most = 0, missing = 0, displaced = 0;
    for (int j = Workers::rank(); j < kCell; j += Workers::size()) {
      uint32_t coordinate = mask::kNowhere;
      if (column * kCell + j < tokens.bands.kv_len) {
        const Token key = token(plane, true, column * kCell + j);
        if (key.index >= 0) coordinate = kind.coordinate(key);
        least = lesser(least, coordinate);
        coordinate == mask::kNowhere ? missing = 1 : most = greater(most, coordinate);
      }
      displaced |= coordinate ^ (column * kCell + j);
      formula.key_tags[at * kCell + j] = coordinate;
    }
    const KeySummary summary{Workers::least(least), Workers::most(most), Workers::bit_or(missing) == 0,
                             Workers::bit_or(displaced) == 0};
    if (Workers::leads()) formula.key_summaries[at] = summary;
  }
};

class Tagger {
 public:
  Tagger(Executor& executor, const Recipe& recipe, const Layout& layout, const Layout::Parts& parts)
      : executor_(executor),
        plan_(parts.view),
        outermost_{plan_.bands, plan_.heads},
        next_table_(layout.table_bytes > 0 ? parts.tables : nullptr) {
    for (const Frame& frame : recipe.frames) {
      std::visit([&](const auto& how) { enter(frame.parent, how); }, frame.how);
    }
  }

  void tag(const Ingredient& ingredient, int n) {
    std::visit([&](const auto& kind) { tag(kind, ingredient, n); }, ingredient.kind);
  }

 private:
  const Tokens& tokens(int frame) const { return frame == Frame::kOutermost ? outermost_ : frames_[frame]; }

  template <class How>
  void enter(int parent, const How& how) {
    if constexpr (std::is_same_v<How, mask::Selection>) {
      if (Tokens inner = tokens(parent); !inner.selection.kept && how.kept) {
        inner.selection = how;
        return frames_.push_back(inner);
      }
    }
    const int64_t count = outermost_.place(plan_.batch, false, 0);
    auto* reached = executor_.scratch<Reached>(count);
    for_each(executor_, count, ReindexToken<How>{tokens(parent), how, reached});
    frames_.push_back({plan_.bands, plan_.heads, reached});
  }

  void tag(const mask::PositionRuns& kind, const Ingredient& ingredient, int n) {
    tag(number_documents(executor_, kind), ingredient, n);
  }

  void tag(const mask::Function& kind, const Ingredient& ingredient, int n) {
    tag(tabulate(executor_, kind, ingredient.lengths), ingredient, n);
  }

  void tag(const mask::Tree& kind, const Ingredient& ingredient, int n) {
    const int64_t bytes = copied_table_bytes(kind);
    tag(trace_ancestry(executor_, kind,
                       next_table_ != nullptr ? take_table(bytes) : executor_.scratch<std::byte>(bytes)),
        ingredient, n);
  }

  std::byte* take_table(int64_t bytes) { return std::exchange(next_table_, next_table_ + bytes); }

  template <class Kind>
  void tag(Kind kind, const Ingredient& ingredient, int n) {
    Term term = ingredient.term;
    term.owned = mask::TableKind<Kind> && next_table_ != nullptr;
    if constexpr (std::is_same_v<Kind, mask::Packed>) kind.entries = locate_entries(executor_, kind.layout, kind.bits);
    if constexpr (std::is_same_v<Kind, mask::Blocks>) {
      if (term.owned) kind = copy_table(executor_, kind, take_table(copied_table_bytes(kind)));
    }
    if constexpr (mask::TableKind<Kind>) {
      const mask::Table table = kind.table();
      term.table = bits_as<int64_t>(table.data) - (term.owned ? bits_as<int64_t>(plan_.formula.storage) : 0);
      term.column_stride = table.column_stride;
      term.element_bits = table.element_bits;
    }
    for_each(executor_, int64_t{plan_.batch} * plan_.heads * (plan_.rows + plan_.columns),
             TagCell<Kind>{tokens(ingredient.frame), kind, plan_.formula, term, n});
  }

  Executor& executor_;
  const PlanView& plan_;
  Tokens outermost_;
  std::vector<Tokens> frames_;
  std::byte* next_table_;
};

}  // namespace

void tag_tokens(Executor& executor, const Recipe& recipe, const Layout& layout, const Layout::Parts& parts) {
  Tagger tagger(executor, recipe, layout, parts);
  for (int n = 0; n < layout.terms; ++n) tagger.tag(recipe.ingredients[n], n);
}

}  // namespace anymask::planning
