#include "plan/prepare_kinds.h"

#include <vector>

#include "core/for_each.h"
#include "plan/mask_tile.h"

namespace anymask::planning {
namespace {

/// A document's id is the index of its first token. The first pass finds the last start in each 64 tokens; the second
/// finds the last start before them, and then each token's own.
struct NumberDocuments {
  using Workers = Team<kWarp>;
  mask::PositionRuns runs;
  int* last_starts;
  int* ids;

  ANYMASK_HD void operator()(int64_t index) const {
    const int mask_tiles = ceil_div(runs.length, kMaskTile);
    const auto batch = static_cast<int>(index / mask_tiles), tile = static_cast<int>(index % mask_tiles);
    const Range own = tokens_of(tile) & Range{0, runs.length};
    uint64_t starts = 0;
    for (int j = own.begin + Workers::rank(); j < own.end; j += Workers::size()) {
      const auto position = [&](int at) { return static_cast<uint64_t>(runs.positions.index(batch, at)); };
      if (j == 0 || position(j) != position(j - 1) + 1) starts |= uint64_t{1} << (j - own.begin);
    }
    starts = Workers::bit_or(starts);
    if (ids == nullptr) {
      if (Workers::leads()) last_starts[index] = last_start(starts, own.begin, -1);
      return;
    }
    int before = -1;
    for (int back = 1; back <= tile && before < 0; back += Workers::size()) {
      const int distance = back + Workers::rank();
      before = Workers::max(distance <= tile ? last_starts[index - distance] : -1);
    }
    for (int j = own.begin + Workers::rank(); j < own.end; j += Workers::size()) {
      const uint64_t up_to_here = starts & (~uint64_t{0} >> (kMaskTile - 1 - (j - own.begin)));
      ids[int64_t{batch} * runs.length + j] = last_start(up_to_here, own.begin, before);
    }
  }

  ANYMASK_HD static int last_start(uint64_t starts, int first, int otherwise) {
    if (starts == 0) return otherwise;
    const auto high = static_cast<uint32_t>(starts >> 32);
    return first + (high != 0 ? 32 + highest_bit(high) : highest_bit(static_cast<uint32_t>(starts)));
  }
};

struct LocateEntry {
  using Workers = Team<kWarp>;
  mask::PackedLayout layout;
  int64_t bits;
  mask::PackedEntry* entries;

  ANYMASK_HD void operator()(int64_t index) const {
    const auto bits_before = [&](int64_t end, int width) {
      int64_t total = 0;
      for (int n = Workers::rank(); n < end; n += Workers::size()) total += layout.bits(layout.entry(n, width));
      return Workers::sum(total);
    };
    constexpr int kStep = mask::PackedLayout::kRowStep;
    int width = layout.row_keys;
    if (width == 0) {
      const int64_t steps = bits / max<int64_t>(bits_before(layout.batch, kStep), 1);
      width = kStep * static_cast<int>(min<int64_t>(steps, mask::PackedLayout::kMaxKeys / kStep));
    }
    mask::PackedEntry own = layout.entry(static_cast<int>(index), width);
    own.kv_len = min(own.kv_len, own.row_keys);
    own.first_bit = bits_before(index, width);
    if (Workers::leads()) entries[index] = layout.bits(own) <= bits - own.first_bit ? own : mask::PackedEntry{};
  }
};

/// Numbers a tree in preorder. Parents come before their children, so a sweep up the nodes finds each subtree's size
/// and its place within its parent's, and a sweep down adds up those places. A warp takes 32 nodes at a time, and only
/// those whose parent is among them go one by one.
struct NumberNodes {
  using Workers = Team<kPassThreads>;
  using Warp = Team<kWarp>;
  /// Each step of a sweep waits for the one before, so a tree of up to so many nodes is numbered in shared memory.
  static constexpr int kStaged = 4096;
  mask::Tree tree;
  Range* all_subtrees;

  ANYMASK_HD void operator()(int64_t batch) const {
    ANYMASK_TEAM_SHARED alignas(16) std::byte memory[kStaged * sizeof(Range)];
    const int count = tree.size(static_cast<int>(batch));
    const mask::Nodes nodes = tree.of(static_cast<int>(batch), count);
    Range* results = all_subtrees + batch * tree.nodes;
    Range* subtrees = count <= kStaged ? reinterpret_cast<Range*>(memory) : results;
    for (int node = Workers::rank(); node < count; node += Workers::size()) subtrees[node] = {nodes.parent(node), 1};
    Workers::sync();
    if (const int each = Warp::size(); Workers::rank() < each) {
      for (int first = round_up(count, each) - each, in_roots = 0; first >= 0; first -= each)
        in_roots += measure(nodes, subtrees, first, in_roots);
      for (int first = 0; first < count; first += each) place(nodes, subtrees, first);
    }
    Workers::sync();
    for (int node = Workers::rank(); node < count; node += Workers::size()) results[node] = subtrees[node];
  }

  /// Leaves each node's place in `begin`, where its parent was, and its size in `end`. Gives the nodes under these
  /// roots.
  ANYMASK_HD static int measure(const mask::Nodes& nodes, Range* subtrees, int first, int in_roots) {
    const int node = first + Warp::rank(), parent = nodes.keys.contains(node) ? subtrees[node].begin : -1;
    Warp::sync();
    int size = nodes.keys.contains(node) ? atomic_load(&subtrees[node].end) : 0, place = 0;
    for (uint32_t left = with_near_parent(parent, first); left != 0; left ^= 1U << highest_bit(left)) {
      const int child = highest_bit(left), above = Warp::broadcast(parent, child) - first;
      const int of_child = Warp::broadcast(size, child), of_above = Warp::broadcast(size, above);
      if (Warp::rank() == child) place = of_above;
      if (Warp::rank() == above) size += of_child;
    }
    const int as_root = parent < 0 ? size : 0, after_roots = in_roots + Warp::sum_before(as_root);
    if (parent < first) place = parent < 0 ? after_roots : atomic_add(&subtrees[parent].end, size);
    if (nodes.keys.contains(node)) subtrees[node] = {place, size};
    return Warp::sum(as_root);
  }

  ANYMASK_HD static void place(const mask::Nodes& nodes, Range* subtrees, int first) {
    const int node = first + Warp::rank(), parent = nodes.keys.contains(node) ? nodes.parent(node) : -1;
    Warp::sync();
    const Range own = nodes.keys.contains(node) ? subtrees[node] : Range{};
    int place = own.begin + (0 <= parent && parent < first ? subtrees[parent].begin : 0);
    for (uint32_t left = with_near_parent(parent, first); left != 0; left &= left - 1) {
      const int child = lowest_bit(left), of_above = Warp::broadcast(place, Warp::broadcast(parent, child) - first);
      if (Warp::rank() == child) place += of_above;
    }
    if (nodes.keys.contains(node)) subtrees[node] = {place, place + own.end};
  }

  ANYMASK_HD static uint32_t with_near_parent(int parent, int first) {
    return Warp::bit_or(uint32_t{parent >= first} << Warp::rank());
  }
};

struct FlagEntries {
  using Workers = Team<kWarp>;
  mask::Lists lists;
  int kv_len, columns;
  bool as_bytes;
  std::byte* flags;

  ANYMASK_HD void operator()(int64_t list) const {
    const Index4 at(list, lists.heads, lists.rows);
    for (int entry = Workers::rank(); entry < lists.entries; entry += Workers::size()) {
      const Range keys = lists.keys(lists.chosen.offset(at.a, at.b, at.c, entry), kv_len);
      if (keys.empty()) continue;
      const int64_t place = list * columns + keys.begin / lists.kv_size;
      if (as_bytes) {
        flags[place] = std::byte{1};
      } else {
        atomic_or(reinterpret_cast<uint32_t*>(flags) + place / kWordBits, 1U << place % kWordBits);
      }
    }
  }
};

struct CopyList {
  using Workers = Team<kWarp>;
  mask::Lists lists;
  int32_t* to;

  ANYMASK_HD void operator()(int64_t list) const {
    const Index4 at(list, lists.heads, lists.rows);
    for (int entry = Workers::rank(); entry < lists.entries; entry += Workers::size()) {
      const int64_t block = lists.chosen.index(at.a, at.b, at.c, entry);
      to[list * lists.entries + entry] = static_cast<int32_t>(clamp<int64_t>(block, -1, INT32_MAX));
    }
  }
};

struct CopyFlag {
  using Workers = Team<1>;
  mask::Blocks blocks;
  std::byte* to;

  ANYMASK_HD void operator()(int64_t index) const {
    const Index4 at(index, blocks.shape[1], blocks.shape[2], blocks.shape[3]);
    to[index] = static_cast<std::byte>(blocks.flags.flag(at.a, at.b, at.c, at.d));
  }
};

}  // namespace

mask::SameId number_documents(Executor& executor, const mask::PositionRuns& runs) {
  const int64_t mask_tiles = int64_t{runs.batch} * ceil_div(runs.length, kMaskTile);
  const Tensor ids = executor.scratch_tensor(DType::kInt32, {runs.batch, runs.length});
  int* last_starts = executor.scratch<int>(mask_tiles);
  for_each(executor, mask_tiles, NumberDocuments{runs, last_starts, nullptr});
  for_each(executor, mask_tiles, NumberDocuments{runs, last_starts, static_cast<int*>(ids.data)});
  return {View(ids), View(ids), true, false};
}

mask::BitRows tabulate(Executor& executor, const mask::Function& function, const mask::Lengths& lengths) {
  const int64_t row_bytes = ceil_div(lengths.keys, 8);
  const Tensor bits =
      executor.scratch_tensor(DType::kUInt8, {function.batch, function.heads, lengths.queries, row_bytes});
  std::vector<uint8_t> host(bits.elements());
  executor.run_tasks(lengths.queries * function.batch * function.heads, [&](int64_t row, int /*thread*/) {
    const Index4 at(row, function.heads, lengths.queries);
    for (int j = 0; j < lengths.keys; ++j) {
      if (function.visible(static_cast<int>(at.a), static_cast<int>(at.b), static_cast<int>(at.c), j)) {
        host[row * row_bytes + j / 8] |= 1 << j % 8;
      }
    }
  });
  executor.upload(bits.data, host.data(), host.size());
  return {{}, View(bits), function.heads};
}

const mask::PackedEntry* locate_entries(Executor& executor, const mask::PackedLayout& layout, int64_t bits) {
  auto* entries = executor.scratch<mask::PackedEntry>(layout.batch);
  for_each(executor, layout.batch, LocateEntry{layout, bits, entries});
  return entries;
}

const Range* number_nodes(Executor& executor, const mask::Tree& tree) {
  auto* subtrees = executor.scratch<Range>(int64_t{tree.batch} * tree.nodes);
  for_each(executor, tree.batch, NumberNodes{tree, subtrees});
  return subtrees;
}

mask::ListedBlocks flag_entries(Executor& executor, const mask::Lists& lists, int kv_len, std::byte* to) {
  const auto columns = static_cast<int>(ceil_div(int64_t{kv_len}, lists.kv_size));
  const int64_t count = int64_t{lists.batch} * lists.heads * lists.rows;
  const bool as_bytes = to != nullptr;
  const int64_t bytes = as_bytes ? count * columns : round_up(count * columns, kWordBits) / 8;
  if (!as_bytes) to = executor.scratch<std::byte>(bytes);
  executor.zero(to, bytes);
  for_each(executor, count, FlagEntries{lists, kv_len, columns, as_bytes, to});
  return {to, as_bytes ? 8 : 1, lists.batch, lists.heads, lists.rows, columns, lists.q_size, lists.kv_size};
}

void copy_lists(const Executor& executor, const mask::Lists& lists, int32_t* to) {
  const Tensor copy(to, DType::kInt32, executor.device(), {lists.batch, lists.heads, lists.rows, lists.entries});
  View alike = View(copy);
  alike.data = lists.chosen.data;
  if (copy.elements() == 0) return;
  if (alike == lists.chosen) return executor.copy_bytes(to, alike.data, copy.elements() * sizeof(int32_t));
  for_each(executor, copy.elements() / lists.entries, CopyList{lists, to});
}

mask::Blocks copy_table(const Executor& executor, const mask::Blocks& blocks, std::byte* to) {
  const int* shape = blocks.shape;
  const Tensor copy(to, DType::kBool, executor.device(), {shape[0], shape[1], shape[2], shape[3]});
  for_each(executor, copy.elements(), CopyFlag{blocks, to});
  mask::Blocks result = blocks;
  result.flags = View(copy);
  return result;
}

}  // namespace anymask::planning
