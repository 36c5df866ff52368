// Where each request's new tokens and cached keys are. No index that the user gave is followed out of bounds.
#pragma once

#include "anymask/serving.h"
#include "core/check.h"
#include "core/divisor.h"
#include "plan/band.h"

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

  ANYMASK_HD Slot find(int batch, int key) const {
    if (!table) return {batch, key};
    const int64_t page = table.index(batch, key / size);
    return {0 <= page && page < count ? static_cast<int>(page) : Slot::kNoPage, key % size};
  }

  /// Throws for a key that `find` gave no page. It reads the table, so that must be on the CPU.
  [[noreturn]] void refuse(int batch, int key) const;
};

/// Checks a cache against `tokens`, which is q or the new keys. The requests' band has their lengths and no mask.
Requests check_requests(const Argument& tokens, const PagedCache& cache);
PageTable page_table_of(const PagedCache& cache);

}  // namespace anymask::decode
