#include "attention/paged_kv.h"

#include "core/check.h"

namespace anymask::decode {

void PageTable::refuse(int batch, int key) const {
  throw ValueError(text("page_table holds ", table.index(batch, key / size), " for key ", key, " of request ", batch,
                        ", but the cache has ", count, " pages"));
}

}  // namespace anymask::decode
