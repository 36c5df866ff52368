#include "anymask/formats.h"

#include <algorithm>
#include <numeric>

#include "core/check.h"
#include "core/for_each.h"
#include "plan/prepare_kinds.h"

namespace anymask {
namespace {

using formats::Packing;
using mask::PackedEntry;
using mask::PackedLayout;

/// What the lengths come to.
struct Measure {
  int64_t words;
  int64_t shortest, most_queries, most_keys;
};

struct MeasureLengths {
  using Workers = Team<kPassThreads>;
  PackedLayout layout;
  const PackedEntry* entries;
  Measure* measure;

  ANYMASK_HD void operator()(int64_t /*index*/) const {
    Measure own{};
    for (int n = Workers::rank(); n < layout.batch; n += Workers::size()) {
      const int64_t queries = layout.q_lengths.index(n), keys = layout.kv_lengths.index(n);
      own = {own.words + layout.bits(entries[n]) / (layout.format == mask::Format::kFlashInfer ? 8 : 32),
             min(own.shortest, min(queries, keys)), max(own.most_queries, queries), max(own.most_keys, keys)};
    }
    own = {Workers::sum(own.words), Workers::min(own.shortest), Workers::max(own.most_queries),
           Workers::max(own.most_keys)};
    if (Workers::leads()) *measure = own;
  }
};

Measure measure_lengths(Executor& executor, const PackedLayout& layout, const Packing& packing) {
  Argument{"q_lengths", packing.q_lengths}.is_on(executor.device());
  Argument{"kv_lengths", packing.kv_lengths}.is_on(executor.device());
  auto* on_device = executor.scratch<Measure>(1);
  for_each(executor, 1, MeasureLengths{layout, planning::locate_entries(executor, layout, INT64_MAX), on_device});
  Measure measure{};
  executor.download(&measure, on_device, sizeof(measure));
  require(measure.shortest >= 0, "q_lengths or kv_lengths holds ", measure.shortest, ", which is negative");
  require(std::max(measure.most_queries, measure.most_keys) <= PackedLayout::kMaxKeys,
          "q_lengths or kv_lengths is over ", PackedLayout::kMaxKeys, ", the most for a packed mask");
  return measure;
}

void check_word_count(const Tensor& words, int64_t expected, const Packing& packing) {
  require(words.shape[0] == expected, "words has ", words.shape[0], " elements, but the format ", packing.format,
          " takes ", expected, " for these lengths");
}

/// The layout for booleans of some shape, and the words that it takes.
std::pair<PackedLayout, int64_t> lay_out(Executor& executor, const Tensor& visible, const Packing& packing) {
  Argument{"visible", visible}.is_flag().has_rank(3, "[batch, queries, keys]");
  Argument{"q_lengths", packing.q_lengths}.has_shape(visible.sizes().first(1));
  PackedLayout layout = mask::make_packed_layout(packing);
  if (layout.is_square()) {
    const std::string why_not =
        visible.shape[1] == visible.shape[2] ? why_not_a_side(layout, visible.shape[1]) : "the format is for squares";
    require(why_not.empty(), "visible has shape ", visible.sizes(), ", but ", why_not);
    layout.side = static_cast<int>(visible.shape[1]);
  }
  require(packing.format != mask::Format::kTrtLlm || visible.shape[2] <= PackedLayout::kMaxKeys, "visible has shape ",
          visible.sizes(), ", but the most keys are ", PackedLayout::kMaxKeys);
  layout.row_keys = static_cast<int>(
      round_up(std::clamp<int64_t>(visible.shape[2], 1, PackedLayout::kMaxKeys), PackedLayout::kRowStep));
  const Measure measure = measure_lengths(executor, layout, packing);
  require(measure.most_queries <= visible.shape[1] && measure.most_keys <= visible.shape[2],
          "q_lengths and kv_lengths reach ", measure.most_queries, " and ", measure.most_keys,
          ", but visible has shape ", visible.sizes());
  return {layout, visible.shape[2] == 0 ? 0 : measure.words};
}

struct PackRow {
  using Workers = Team<kWarp>;
  PackedLayout layout;
  const PackedEntry* entries;
  View visible;
  int64_t rows;
  uint32_t* words;

  ANYMASK_HD void operator()(int64_t index) const {
    const PackedEntry entry = entries[index / rows];
    if (index % rows >= entry.q_len) return;
    const int64_t row = entry.first_bit + layout.query_part(entry, index % rows);
    for (int key = Workers::rank(); key < entry.kv_len; key += Workers::size()) {
      const int64_t bit = row + layout.key_part(key);
      // No two pairs share a bit, so adding it sets it.
      if (visible.flag(index / rows, index % rows, key)) atomic_add(words + bit / 32, 1U << bit % 32);
    }
  }
};

}  // namespace

int64_t formats::word_count(const Tensor& visible, const Packing& packing, const Context& context) {
  Executor executor(visible.device, context);
  return lay_out(executor, visible, packing).second;
}

void formats::pack(const Tensor& visible, const Packing& packing, const Tensor& words, const Context& context) {
  Argument{"visible", visible}.is_on(visible.device);
  Argument{"words", words}.has_type(word_type(packing.format)).has_rank(1, "flat").is_on(visible.device);
  require(words.shape[0] <= 1 || words.strides[0] == 1, "words must be contiguous");
  Executor executor(visible.device, context);
  const auto [layout, count] = lay_out(executor, visible, packing);
  check_word_count(words, count, packing);
  // Atomics work on whole aligned words, which a buffer of bytes need not be.
  const int64_t bytes = count * size_of(words.dtype);
  auto* whole = executor.zeroed_scratch<uint32_t>(ceil_div(bytes, 4));
  for_each(
      executor, visible.shape[0] * visible.shape[1],
      PackRow{layout, planning::locate_entries(executor, layout, INT64_MAX), View(visible), visible.shape[1], whole});
  executor.copy_bytes(words.data, whole, bytes);
}

Mask masks::packed(const Tensor& words, const Packing& packing, const Context& context) {
  Mask result = mask::packed_without_waiting(words, packing);
  Argument{"words", words}.is_on(words.device);
  Executor executor(words.device, context);
  PackedLayout layout = mask::make_packed_layout(packing);
  layout.row_keys = PackedLayout::kRowStep;
  const Measure measure = measure_lengths(executor, layout, packing);
  if (packing.format == mask::Format::kTrtLlm && measure.words > 0) {
    // Rows may be any number of steps wide that covers the keys.
    const int64_t least = ceil_div(measure.most_keys, PackedLayout::kRowStep), steps = words.shape[0] / measure.words;
    const bool fits = words.shape[0] % measure.words == 0 && least <= steps &&
                      steps <= PackedLayout::kMaxKeys / PackedLayout::kRowStep;
    check_word_count(words, measure.words * (fits ? steps : least), packing);
    return result;
  }
  if (!layout.is_square() || layout.batch == 0) {
    check_word_count(words, measure.words, packing);
    return result;
  }
  // Any square that holds the lengths will do. Failing that, the smallest is the one to name.
  const int64_t per_side = int64_t{2} * layout.warps_n * layout.batch,
                longest = std::max(measure.most_queries, measure.most_keys);
  int64_t side = words.shape[0] / per_side;
  if (words.shape[0] % per_side != 0 || side < longest || !why_not_a_side(layout, side).empty()) {
    side = round_up(longest, 16 * std::lcm(layout.warps_m, layout.warps_n));
    const std::string why_not = why_not_a_side(layout, side);
    require(why_not.empty(), "q_lengths or kv_lengths holds ", longest, ", but ", why_not);
  }
  check_word_count(words, side * per_side, packing);
  return result;
}

}  // namespace anymask
