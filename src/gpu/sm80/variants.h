// The kernels that are built. A problem runs on the first shape that holds its head dims and fits the card.
#pragma once

#include <array>

#include "attention/decode_problem.h"
#include "attention/problem.h"
#include "core/executor.h"

namespace anymask::sm80 {

/// The shared memory that a block may have on sm_75; on sm_86, sm_89 and sm_120; and on sm_80.
inline constexpr int kSmallCard = 64 << 10, kMiddleCard = 99 << 10, kLargeCard = 163 << 10;

/// What the kernels are chosen for.
struct Card {
  int shared_bytes, sm_count;
};

struct ForwardShape {
  int dim, value_dim;
  /// Cells of queries in a block. Each of its four warps has 16 rows of each.
  int q_mask_tiles;
  /// The smallest card that it must fit.
  int card;
};

inline constexpr std::array kForwardShapes = {
    ForwardShape{.dim = 64, .value_dim = 64, .q_mask_tiles = 2, .card = kSmallCard},
    ForwardShape{.dim = 128, .value_dim = 128, .q_mask_tiles = 2, .card = kSmallCard},
    ForwardShape{.dim = 256, .value_dim = 256, .q_mask_tiles = 1, .card = kMiddleCard},
};

struct BackwardShape {
  int dim, value_dim;
  /// Cells of keys in a block, each with four warps for each share of the columns of dK and dV.
  int kv_mask_tiles, column_shares;
  /// Values are loaded again in each step, into the queries' buffer.
  bool compact;
  int card;
};

inline constexpr std::array kBackwardShapes = {
    BackwardShape{
        .dim = 64, .value_dim = 64, .kv_mask_tiles = 1, .column_shares = 1, .compact = false, .card = kSmallCard},
    BackwardShape{
        .dim = 128, .value_dim = 128, .kv_mask_tiles = 2, .column_shares = 1, .compact = false, .card = kLargeCard},
    BackwardShape{
        .dim = 128, .value_dim = 128, .kv_mask_tiles = 1, .column_shares = 1, .compact = true, .card = kSmallCard},
    BackwardShape{
        .dim = 256, .value_dim = 256, .kv_mask_tiles = 1, .column_shares = 2, .compact = false, .card = kLargeCard},
    BackwardShape{
        .dim = 256, .value_dim = 256, .kv_mask_tiles = 1, .column_shares = 2, .compact = true, .card = kMiddleCard},
};

/// sm_75 has kernels of its own, for float16 and the shapes that fit it.
enum class Generation { kTuring, kLater };

template <class Element, Generation kGeneration>
void launch_forward(Executor& executor, const ForwardProblem& problem, const Card& card);

template <class Element, Generation kGeneration>
void launch_backward(Executor& executor, const BackwardProblem& problem, const Card& card);

template <class Element, Generation kGeneration>
void launch_decode(Executor& executor, const decode::Problem& problem, const Card& card);

template <class Element, Generation kGeneration>
void launch_key_weights(Executor& executor, const KeyWeightsProblem& problem);

}  // namespace anymask::sm80
