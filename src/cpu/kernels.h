// The CPU kernels are compiled once for each instruction set, into a namespace of that name.
#pragma once

#include <cstdint>

#include "attention/gather_problem.h"
#include "attention/split_kv.h"

namespace anymask::cpu {

/// Vector loops run over whole multiples of this many floats.
inline constexpr int kPadding = 64;

/// The GQA-packed rows in a Q tile of a decode call.
inline constexpr int kDecodeRows = 64;

/// One task's sums for all keys of one head, as [key, dim] with dims padded.
struct KeyGradients {
  float* dk;
  float* dv;
};

/// A share of the queries that read one key head.
struct Share {
  int batch, kv_head, index, count;
};

struct Kernels {
  const char* instruction_set;
  size_t workspace_bytes;
  /// Attends from the query tile at this rank.
  void (*forward)(const ForwardProblem& problem, int batch, int head, int rank, void* workspace);
  /// Writes dQ for the share, and adds what it gives to dK and dV.
  void (*backward)(const BackwardProblem& problem, Share share, KeyGradients sums, void* workspace);
  void (*decode)(const decode::Problem& problem, const decode::Outputs& results, const decode::WorkTile& work,
                 void* workspace);
  /// The column sums of P, for 64 keys.
  void (*key_weights)(const KeyWeightsProblem& problem, int batch, int head, int column, void* workspace);
  void (*renormalise)(const RenormaliseProblem& problem, int batch, int head, int row, void* workspace);

  void (*gather_forward)(const gather::ForwardProblem& problem, const gather::WorkTile& work, void* workspace);
  void (*gather_backward)(const gather::BackwardProblem& problem, const gather::WorkTile& work, int copy,
                          void* workspace);
  void (*gather_weights)(const gather::WeightsProblem& problem, const gather::WorkTile& work, void* workspace);
  void (*gather_renormalise)(const gather::RenormaliseProblem& problem, const gather::WorkTile& work, void* workspace);
};

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace anymask::cpu
