// Real copies of every rank and swizzle, through a pipeline, with boxes that hang over the tensor's edges.
#include <numeric>
#include <utility>

#include "gpu/ptx/tma.cuh"
#include "gpu/tile/pipeline.cuh"
#include "gpu/tile/shared_tile.h"
#include "on_gpu.cuh"

namespace anymask::tile {
namespace {

constexpr int kRows = 21, kColumns = 72, kOuterSize = 2, kBoxRows = 8;

template <int kRank>
__device__ ptx::Corner<kRank> corner_of(int mask_head, int row, int column) {
  return [&]<int... kAxes>(std::integer_sequence<int, kAxes...>) {
    return ptx::Corner<kRank>((mask_head >> (kRank - 3 - kAxes) & 1)..., row, column);
  }(std::make_integer_sequence<int, kRank - 2>());
}

/// Warp 0 loads each box. Warp 1 counts the elements that are not where the tile says, and stores the box.
template <int kRank, Swizzle kSwizzle>
__global__ void relay(const __grid_constant__ ptx::TensorMap<kRank> from, const __grid_constant__ ptx::TensorMap<5> to,
                      int* misplaced) {
  using Tile = SharedTile<uint16_t, kBoxRows, ptx::width_of(kSwizzle) / 2, kSwizzle>;
  __shared__ Tile tiles[2];
  __shared__ Pipeline<2> pipeline;
  if (threadIdx.x == 0) pipeline.init(1), ptx::fence_proxy_async();
  __syncthreads();
  constexpr int kAcross = ceil_div(kColumns, Tile::kColumns), kDown = ceil_div(kRows, kBoxRows);
  for (int n = 0; n < kAcross * kDown << (kRank - 2); ++n) {
    const int mask_head = n / (kAcross * kDown), row = n / kAcross % kDown * kBoxRows,
              column = n % kAcross * Tile::kColumns;
    Tile& tile = tiles[pipeline.stage(n)];
    if (ptx::warp() == 0) {
      pipeline.acquire(n);
      if (ptx::elect_one()) {
        pipeline.full(n).arrive_expect_tx(sizeof(tile));
        ptx::tma_load(&tile, from, corner_of<kRank>(mask_head, row, column), pipeline.full(n));
      }
      continue;
    }
    pipeline.wait(n);
    for (int at = ptx::lane(); at < kBoxRows * Tile::kColumns; at += 32) {
      const int r = at / Tile::kColumns, c = at % Tile::kColumns;
      const bool inside = row + r < kRows && column + c < kColumns;
      const int expected = inside ? 1 + (mask_head * kRows + row + r) * kColumns + column + c : 0;
      if (*reinterpret_cast<uint16_t*>(tile.bytes + Tile::offset(r, c)) != expected) atomicAdd(misplaced, 1);
    }
    if (ptx::elect_one())
      ptx::tma_store_evict_first(to, corner_of<5>(mask_head, row, column), &tile), ptx::bulk_commit();
    ptx::bulk_wait_read();
    pipeline.release(n);
  }
}

/// Axes beyond the tensor's own `rank` have size 1.
template <int kRank>
ptx::TensorMap<kRank> map_of(const OnGpu<uint16_t>& data, int rank, Swizzle swizzle) {
  std::array<int64_t, kRank> shape;
  std::array<int, kRank> box;
  for (int axis = 0; axis < kRank; ++axis) shape[axis] = axis < kRank - rank ? 1 : kOuterSize, box[axis] = 1;
  shape[kRank - 2] = kRows, shape[kRank - 1] = kColumns;
  box[kRank - 2] = kBoxRows, box[kRank - 1] = ptx::width_of(swizzle) / 2;
  return ptx::make_tensor_map<kRank>(Tensor(data.data(), DType::kInt16, Device::cuda(), shape), box, swizzle);
}

template <int kRank, Swizzle kSwizzle>
void check_copy() {
  const int count = kRows * kColumns << (kRank - 2);
  std::vector<uint16_t> values(count + kBoxRows * kColumns, 7);  // what follows the tensor must be left alone
  const OnGpu<uint16_t> to(values);
  std::iota(values.begin(), values.begin() + count, 1);
  const OnGpu<uint16_t> from(values);
  const OnGpu<int> misplaced(std::vector<int>(1));
  relay<kRank, kSwizzle>
      <<<1, 64>>>(map_of<kRank>(from, kRank, kSwizzle), map_of<5>(to, kRank, kSwizzle), misplaced.data());
  EXPECT_EQ(misplaced.download()[0], 0) << "swizzle " << ptx::width_of(kSwizzle);
  EXPECT_EQ(to.download(), values) << "swizzle " << ptx::width_of(kSwizzle);
}

template <int kRank>
void check_every_swizzle() {
  check_copy<kRank, Swizzle::kNone>();
  check_copy<kRank, Swizzle::k32>();
  check_copy<kRank, Swizzle::k64>();
  check_copy<kRank, Swizzle::k128>();
}

using Tma = OnHopper;
TEST_F(Tma, Rank2) { check_every_swizzle<2>(); }
TEST_F(Tma, Rank3) { check_every_swizzle<3>(); }
TEST_F(Tma, Rank4) { check_every_swizzle<4>(); }
TEST_F(Tma, Rank5) { check_every_swizzle<5>(); }

}  // namespace
}  // namespace anymask::tile
