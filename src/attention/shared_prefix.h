// Requests that begin with the same keys read them once (cascade attention). Each attends to its own keys as usual.
// Then the tokens of all attend to the prefix as one request, which fills whole Q tiles, and the two results are
// merged.
#pragma once

#include "attention/paged_kv.h"

namespace anymask::decode {

struct SharedPrefix {
  /// Of the call on the prefix, [1, H, all tokens, ...].
  Tensor q, out, lse;
  /// Of the call on the requests' own keys; and in the end, of both.
  Tensor own_lse;

  SharedPrefix(Executor& executor, const Tensor& queries, const Tensor& own_out, const OptionalTensor& wanted_lse);

  /// A request that has no keys keeps its zeros.
  void merge_into(const Executor& executor, const Requests& requests, const Tensor& own_out) const;
};

}  // namespace anymask::decode
