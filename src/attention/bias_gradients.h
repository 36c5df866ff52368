// Where the backward pass adds up dS, as the gradients of the biases. They have the biases' own shapes, so many pairs
// may add to one element.
//
// Float addition depends on its order. So a deterministic pass with such sums runs twice: first to find the largest
// term, and then to add the terms as 64-bit integers, in a unit that is a small fraction of that.
#pragma once

#include "attention/score_mod.h"
#include "core/for_each.h"

namespace anymask {

struct BiasGradients {
  enum class Mode { kFloats, kLargest, kIntegers };

  /// Zeros at first. One that is not wanted is absent.
  DenseBias dense;
  RelativeBias relative;
  Mode mode = Mode::kFloats;
  /// The bits of a float.
  int* largest = nullptr;
  /// How many bits a term may have, so that no sum overflows.
  int term_bits = 0;
  /// All CTAs would queue for the few elements of a relative bias. So it may have copies, a power of two of them.
  int relative_copies = 1, copy_elements = 0;

  ANYMASK_HD explicit operator bool() const { return dense || relative; }

  /// The power of two that turns terms into integers.
  ANYMASK_HD float integer_scale() const {
    const int exponent = (*largest >> 23) - 126;  // all terms are below 2^exponent
    return bits_as<float>((min(term_bits - exponent, 126) + 127) << 23);
  }

  ANYMASK_HD void add(const View& sums, int64_t offset, float term) const {
    using Integer = unsigned long long;
    if (term == 0) return;
    if (mode == Mode::kFloats) {
      atomic_add(sums.as<float>() + offset, term);
    } else if (mode == Mode::kLargest) {
      atomic_max(largest, bits_as<int>(term) & INT32_MAX);  // as bits, so that NaN wins
    } else {
      atomic_add(sums.as<Integer>() + offset, static_cast<Integer>(llrintf(term * integer_scale())));
    }
  }

  /// Calls `visit(sums, offset_of)` for each that is wanted. `offset_of` takes a pair.
  template <class Visit>
  ANYMASK_HD void for_each_wanted(Visit visit) const {
    ANYMASK_NO_UNROLL
    for (int which = 0; which < 2; ++which) {
      const View& sums = which == 0 ? static_cast<const View&>(dense) : relative;
      if (!sums) continue;
      visit(sums, [&](const Pair& pair) {
        return sums.offset(pair.entry, pair.head, pair.query, which == 0 ? dense.column(pair) : relative.column(pair));
      });
    }
  }
};

/// Neighbouring pairs often add to the same element, so their terms are summed before they go to memory.
struct PendingSum {
  int64_t offset = -1;
  float sum = 0;

  ANYMASK_HD void add(const BiasGradients& gradients, const View& sums, int64_t at, float term) {
    if (at != offset) gradients.add(sums, offset, sum), *this = {at, 0};
    sum += term;
  }
};

/// Adds up the copies of a relative bias's gradient, which are contiguous.
void write_sum_of_copies(const Executor& executor, const BiasGradients& gradients, const Tensor& to);

/// Converts integer sums, which are contiguous, into the gradient.
void write_integer_sums(const Executor& executor, const BiasGradients& gradients, const View& sums, const Tensor& to);

}  // namespace anymask
