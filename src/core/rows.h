// Copying rows of any type and strides, at the speed of memory where they are contiguous.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/for_each.h"
#include "core/view.h"

namespace anymask {

/// Calls `use` with an unsigned integer as large as an element.
template <class Use>
ANYMASK_HD void with_bits_of(DType dtype, Use use) {
  switch (size_of(dtype)) {
    case 1: return use(uint8_t{});
    case 2: return use(uint16_t{});
    case 4: return use(uint32_t{});
    default: return use(uint64_t{});
  }
}

/// The default row is zeros.
struct Row {
  std::byte* data = nullptr;
  int64_t stride = 1;

  /// A row along the last axis of a view that has `rank` of them.
  ANYMASK_HD static Row of(const View& view, int rank, int64_t a, int64_t b, int64_t c = 0) {
    return {view.as<std::byte>() + view.offset(a, b, c) * size_of(view.dtype), view.strides[rank - 1]};
  }
};

#ifdef __CUDA_ARCH__
/// Writes aligned chunks of 16 bytes, several in flight for each thread. Where the source is not aligned with them,
/// each comes from five aligned words, and so the first and last go byte by byte, lest they read outside the row.
template <class Workers>
__device__ void copy_bytes(std::byte* to, const std::byte* from, int64_t bytes) {
  constexpr int kInFlight = 4;
  const auto skew = static_cast<int>((bits_as<uintptr_t>(from) - bits_as<uintptr_t>(to)) % 16);
  const int margin = from != nullptr && skew % 4 != 0 ? 16 : 0;
  const int64_t head = min<int64_t>((0 - bits_as<uintptr_t>(to)) % 16 + margin, bytes);
  const int64_t chunks = max<int64_t>(bytes - head - margin, 0) / 16;
  const auto read = [&](int64_t chunk) -> uint4 {
    if (from == nullptr) return {};
    const std::byte* at = from + head + 16 * chunk;
    if (skew == 0) return *reinterpret_cast<const uint4*>(at);
    const auto* words = reinterpret_cast<const uint32_t*>(at - skew % 4);
    const int shift = 8 * (skew % 4);
    return {__funnelshift_r(words[0], words[1], shift), __funnelshift_r(words[1], words[2], shift),
            __funnelshift_r(words[2], words[3], shift), __funnelshift_r(words[3], shift != 0 ? words[4] : 0, shift)};
  };
  // The bytes at either end are asked for first, or each row would end with two more waits for memory.
  constexpr int kEdges = ceil_div(64, Workers::size());
  const auto for_each_edge = [&](auto visit) {
#pragma unroll
    for (int n = 0; n < kEdges; ++n) {
      const int own = Workers::rank() + n * Workers::size();
      if (own < bytes - 16 * chunks) visit(n, own < head ? own : own + 16 * chunks);
    }
  };
  std::byte edges[kEdges] = {};
  if (from != nullptr) for_each_edge([&](int n, int64_t at) { edges[n] = from[at]; });
  for (int64_t first = Workers::rank(); first < chunks; first += kInFlight * Workers::size()) {
    uint4 held[kInFlight];
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (first + n * Workers::size() < chunks) held[n] = read(first + n * Workers::size());
    }
#pragma unroll
    for (int n = 0; n < kInFlight; ++n) {
      if (first + n * Workers::size() < chunks)
        reinterpret_cast<uint4*>(to + head)[first + n * Workers::size()] = held[n];
    }
  }
  for_each_edge([&](int n, int64_t at) { to[at] = edges[n]; });
}
#else
template <class Workers>
void copy_bytes(std::byte* to, const std::byte* from, int64_t bytes) {
  from == nullptr ? std::memset(to, 0, bytes) : std::memcpy(to, from, bytes);
}
#endif

template <class Workers>
ANYMASK_HD void copy_row(Row to, Row from, int64_t width, DType dtype) {
  if (to.stride == 1 && from.stride == 1) return copy_bytes<Workers>(to.data, from.data, width * size_of(dtype));
  with_bits_of(dtype, [&]<class Bits>(Bits zero) {
    for (int64_t n = Workers::rank(); n < width; n += Workers::size()) {
      reinterpret_cast<Bits*>(to.data)[n * to.stride] =
          from.data == nullptr ? zero : reinterpret_cast<const Bits*>(from.data)[n * from.stride];
    }
  });
}

}  // namespace anymask
