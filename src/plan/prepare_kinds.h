// Work that some kinds need before they can be asked about single tokens.
#pragma once

#include <cstddef>

#include "core/executor.h"
#include "mask/kinds.h"
#include "mask/node.h"

namespace anymask::planning {

/// Gives each run of consecutive positions an id.
mask::SameId number_documents(Executor& executor, const mask::PositionRuns& runs);

/// Calls the function for every pair, on the host.
mask::BitRows tabulate(Executor& executor, const mask::Function& function, const mask::Lengths& lengths);

/// Finds each batch entry's bits. One that would end past `bits` is made empty.
const mask::PackedEntry* locate_entries(Executor& executor, const mask::PackedLayout& layout, int64_t bits);

/// Gives each node the range of its subtree, in preorder.
const Range* number_nodes(Executor& executor, const mask::Tree& tree);

/// Sets a flag for each entry: a byte at `to`, or if that is null, a bit in scratch memory.
mask::ListedBlocks flag_entries(Executor& executor, const mask::Lists& lists, int kv_len, std::byte* to);

/// Copies the lists to contiguous int32.
void copy_lists(const Executor& executor, const mask::Lists& lists, int32_t* to);

/// Copies the flags to contiguous bytes.
mask::Blocks copy_table(const Executor& executor, const mask::Blocks& blocks, std::byte* to);

}  // namespace anymask::planning
