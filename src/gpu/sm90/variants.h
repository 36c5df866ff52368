// The kernels that are built. A problem runs on the first shape that holds its head dims; TMA pads it with zeros.
#pragma once

#include <array>

#include "attention/decode_problem.h"
#include "attention/problem.h"
#include "core/executor.h"

namespace anymask::sm90 {

struct ForwardShape {
  int dim, value_dim;
  /// Cells of keys in one step.
  int kv_mask_tiles;
  /// Buffers for queries, and for keys and values.
  int query_stages, key_stages;
  /// Columns of the output that are staged at once.
  int staged_columns;
  /// Cells of queries in a block, one for each math warpgroup.
  int q_mask_tiles = 2;
  /// Whether a warpgroup leaves out those cells of a step that only the other sees. That lengthens every step.
  bool skip_per_warpgroup = false;
};

inline constexpr std::array kForwardShapes = {
    ForwardShape{
        .dim = 64, .value_dim = 64, .kv_mask_tiles = 2, .query_stages = 4, .key_stages = 4, .staged_columns = 64},
    ForwardShape{
        .dim = 128, .value_dim = 128, .kv_mask_tiles = 2, .query_stages = 2, .key_stages = 2, .staged_columns = 128},
    ForwardShape{
        .dim = 192, .value_dim = 128, .kv_mask_tiles = 2, .query_stages = 1, .key_stages = 2, .staged_columns = 64},
    ForwardShape{
        .dim = 256, .value_dim = 256, .kv_mask_tiles = 1, .query_stages = 1, .key_stages = 2, .staged_columns = 128},
};

/// Where rows are short, starting and ending them outweighs the products. Three blocks of one cell then share a
/// multiprocessor and fill each other's gaps, at the price of loading every key twice as often. It suits fine masks
/// too.
inline constexpr ForwardShape kSmallShape{.dim = 64,
                                          .value_dim = 64,
                                          .kv_mask_tiles = 1,
                                          .query_stages = 2,
                                          .key_stages = 3,
                                          .staged_columns = 64,
                                          .q_mask_tiles = 1};

/// For masks that leave many tiles half empty.
inline constexpr ForwardShape kFineShape = [] {
  ForwardShape shape = kForwardShapes[1];
  shape.skip_per_warpgroup = true;
  return shape;
}();

struct BackwardShape {
  int dim, value_dim;
  /// Cells of keys that a block owns.
  int kv_mask_tiles;
  /// Buffers for keys, for values, and for queries with their output gradients.
  int key_stages, value_stages, query_stages;
};

inline constexpr std::array kBackwardShapes = {
    BackwardShape{
        .dim = 64, .value_dim = 64, .kv_mask_tiles = 2, .key_stages = 4, .value_stages = 2, .query_stages = 4},
    BackwardShape{
        .dim = 128, .value_dim = 128, .kv_mask_tiles = 2, .key_stages = 2, .value_stages = 1, .query_stages = 2},
    BackwardShape{
        .dim = 256, .value_dim = 256, .kv_mask_tiles = 1, .key_stages = 1, .value_stages = 1, .query_stages = 2},
};

struct DecodeShape {
  int dim, value_dim;
  /// Buffers for a cell of keys and values.
  int stages;
  /// What the math warps can spare.
  int producer_registers;
};

inline constexpr std::array kDecodeShapes = {
    DecodeShape{.dim = 64, .value_dim = 64, .stages = 8, .producer_registers = 120},
    DecodeShape{.dim = 128, .value_dim = 128, .stages = 4, .producer_registers = 120},
    DecodeShape{.dim = 256, .value_dim = 256, .stages = 2, .producer_registers = 88},
    DecodeShape{.dim = decode::kMlaDim, .value_dim = decode::kMlaValueDim, .stages = 2, .producer_registers = 88},
};

/// `Element` is the cache's type.
template <class Element>
void launch_decode(Executor& executor, const decode::Problem& problem);

/// Each shape is built for both 16-bit types, with and without the score options and dropout. The forward pass is also
/// built for 8-bit queries and keys, without them.
template <class Element>
void launch_forward(Executor& executor, const ForwardProblem& problem);

template <class Element>
void launch_backward(Executor& executor, const BackwardProblem& problem);

}  // namespace anymask::sm90
