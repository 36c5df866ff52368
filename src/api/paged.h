// What `paged_attention` and `append_to_cache` ask of a cache and its requests.
#pragma once

#include "anymask/serving.h"
#include "attention/paged_kv.h"
#include "core/check.h"

namespace anymask::api {

/// `tokens` is q, or the new keys. The requests' band has their lengths and no mask.
decode::Requests check_requests(const Argument& tokens, const PagedCache& cache);
decode::PageTable page_table_of(const PagedCache& cache);

}  // namespace anymask::api
