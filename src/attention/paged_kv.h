// Where each request's new tokens and cached keys are. No index that the user gave is followed out of bounds.
#pragma once

#include "anymask/serving.h"
#include "core/check.h"
#include "core/divisor.h"
#include "core/executor.h"
#include "plan/lowering.h"

namespace anymask::decode {

struct Request {
  /// Its place in the tensors that have an entry for each request.
  int batch;
  /// Its place in q and the results: the batch entry, and the row of its first token.
  int entry, origin;
  int q_len, kv_len;
};

struct Requests {
  int batch;
  /// `q_len` counts the tokens of all requests if there are offsets.
  planning::Bands bands;
  View q_offsets;

  /// The rows before the first offset, and those after the last, are two more requests, which have no keys.
  ANYMASK_HD int count() const { return q_offsets ? batch + 2 : batch; }

  ANYMASK_HD Request at(int n) const {
    if (!q_offsets) return {n, n, 0, bands.q_len, bands.seqlen_k(n)};
    const auto offset = [&](int at) { return static_cast<int>(clamp<int64_t>(q_offsets.index(at), 0, bands.q_len)); };
    const Range rows{n <= batch ? offset(n) : 0, n < batch ? offset(n + 1) : n == batch ? bands.q_len : offset(0)};
    return {n < batch ? n : 0, 0, rows.begin, rows.size(), n < batch ? bands.seqlen_k(n) : 0};
  }

  /// The request that has a row of q. It has no tokens if there is none.
  ANYMASK_HD Request owner(int entry, int row) const {
    if (!q_offsets) return at(entry);
    const int found = first_above(batch + 1, row, [&](int n) { return q_offsets.index(n); }) - 1;
    const Request own = 0 <= found && found < batch ? at(found) : Request{};
    return own.origin <= row && row < own.origin + own.q_len ? own : Request{};
  }

  ANYMASK_HD planning::Band band(const Request& request) const {
    return bands.of(request.batch, request.q_len, request.kv_len);
  }
};

/// A key's place in a cache [pages, Hkv, page size, dim].
struct Slot {
  static constexpr int kNoPage = -1;
  int page, row;

  ANYMASK_HD bool exists() const { return page != kNoPage; }
};

struct PageTable {
  /// Without a table, each batch entry is one page.
  View table;
  int count;
  Divisor size;
  /// In CSR form: where each request's pages begin in the table's one row, and how long that is.
  const int* starts = nullptr;
  int listed = 0;

  ANYMASK_HD int entry(int batch, int key) const {
    return starts == nullptr ? key / size : min(starts[batch] + key / size, listed - 1);
  }

  ANYMASK_HD Slot find(int batch, int key) const {
    if (!table) return {batch, key};
    const int64_t page = table.index(batch, entry(batch, key));
    return {0 <= page && page < count ? static_cast<int>(page) : Slot::kNoPage, key % size};
  }

  /// Throws for a key that `find` gave no page. It reads the table, so that must be on the CPU.
  [[noreturn]] void refuse(int batch, int key) const;
};

/// The requests' band has their lengths and no mask.
struct CheckedCache {
  Requests requests;
  PageTable page_table;
  /// Whole lengths, also for a table in CSR form.
  planning::EntryLengths lengths;
};

void check_caches(const Argument& tokens, const Tensor& k, const Tensor& v);
/// Checks a cache against `tokens`, which is q or the new keys.
CheckedCache check_cache(Executor& executor, const Argument& tokens, const PagedCache& cache);

}  // namespace anymask::decode
