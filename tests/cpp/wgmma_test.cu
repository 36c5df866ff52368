// A real GEMM in every mode: each swizzle, each operand order, and A from shared memory or from registers.
#include <random>

#include "gpu/ptx/tma.cuh"
#include "gpu/tile/warpgroup_gemm.cuh"
#include "on_gpu.cuh"

namespace anymask::tile {
namespace {

constexpr int kM = 64, kK = 64;

enum class Left { kKMajor, kMnMajor, kRegisters };

template <class Tile>
__device__ void load_whole(Tile& tile, const ptx::TensorMap<2>& map, ptx::Mbarrier& barrier) {
  for (int column = 0; column < Tile::kColumns; column += Tile::kSlabColumns) {
    ptx::tma_load(tile.bytes + Tile::plain_offset(0, column), map, {0, column}, barrier);
  }
}

template <class ElementType, Swizzle kSwizzle, int kColumns, Left kLeftMode, bool kTransposedRight>
struct Case {
  using Element = ElementType;
  static constexpr int kN = kColumns;
  static constexpr Left kLeft = kLeftMode;
  static constexpr bool kRightIsMnMajor = kTransposedRight;
  using A = SharedTile<Element, kM, kK, kSwizzle>;
  using B = SharedTile<Element, kTransposedRight ? kK : kN, kTransposedRight ? kN : kK, kSwizzle>;
};

template <class Case>
__global__ void multiply(const __grid_constant__ ptx::TensorMap<2> a_map,
                         const __grid_constant__ ptx::TensorMap<2> b_map, float* result) {
  __shared__ typename Case::A a;
  __shared__ typename Case::B b;
  __shared__ ptx::Mbarrier landed;
  if (threadIdx.x == 0) {
    landed.init(1);
    ptx::fence_proxy_async();
    landed.arrive_expect_tx(sizeof(a) + sizeof(b));
    load_whole(a, a_map, landed), load_whole(b, b_map, landed);
  }
  __syncthreads();
  landed.wait(0);

  Accumulator<Case::kN> d = {};
  Packed<kK> held;
  const auto twice_times = [&](const auto& left) {
    for (const bool accumulate : {false, true}) {
      if constexpr (Case::kRightIsMnMajor) {
        issue_gemm<kK>(d, left, mn_major(b), accumulate);
      } else {
        issue_gemm<kK>(d, left, k_major(b), accumulate);
      }
      ptx::wgmma_wait<0>(d);
    }
  };
  if constexpr (Case::kLeft == Left::kKMajor) twice_times(k_major(a));
  if constexpr (Case::kLeft == Left::kMnMajor) twice_times(mn_major(a));
  if constexpr (Case::kLeft == Left::kRegisters) read_rows(held, a, ptx::warp() * kWarpRows), twice_times(held);
#pragma unroll
  for (int n = 0; n < Case::kN / 2; ++n) {
    result[fragment_row(threadIdx.x, n) * Case::kN + fragment_column(threadIdx.x, n)] = d[n];
  }
}

template <class Case>
void check_gemm() {
  using Element = typename Case::Element;
  using A = typename Case::A;
  using B = typename Case::B;
  std::mt19937 random(0);
  const auto small_integers = [&](int count) {
    std::vector<Element> values(count);
    for (Element& value : values) value = Element::nearest(static_cast<float>(random() % 15) - 7);
    return values;
  };
  const std::vector<Element> a = small_integers(kM * kK), b = small_integers(kK * Case::kN);
  const OnGpu<Element> a_on_gpu(a), b_on_gpu(b);
  const OnGpu<float> result(std::vector<float>(kM * Case::kN));
  const auto map_of = [](const OnGpu<Element>& data, int rows, int columns) {
    const Tensor tensor(data.data(), DType::kInt16, Device::cuda(), {rows, columns});
    return ptx::make_tensor_map<2>(tensor, {rows, A::kSlabColumns}, A::kSwizzle);
  };
  multiply<Case><<<1, 128>>>(map_of(a_on_gpu, kM, kK), map_of(b_on_gpu, B::kRows, B::kColumns), result.data());

  std::vector<float> expected(kM * Case::kN);
  for (int n = 0; n < kM * Case::kN; ++n) {
    const int row = n / Case::kN, column = n % Case::kN;
    for (int k = 0; k < kK; ++k) {
      expected[n] += 2 * static_cast<float>(a[Case::kLeft == Left::kMnMajor ? k * kM + row : row * kK + k]) *
                     static_cast<float>(b[Case::kRightIsMnMajor ? k * Case::kN + column : column * kK + k]);
    }
  }
  EXPECT_EQ(result.download(), expected) << "N " << Case::kN << ", left " << static_cast<int>(Case::kLeft);
}

template <Swizzle kSwizzle>
void check_every_order() {
  check_gemm<Case<BFloat16, kSwizzle, 32, Left::kKMajor, false>>();
  check_gemm<Case<Float16, kSwizzle, 64, Left::kKMajor, true>>();
  check_gemm<Case<Float16, kSwizzle, 128, Left::kMnMajor, false>>();
  check_gemm<Case<BFloat16, kSwizzle, 128, Left::kMnMajor, true>>();
  check_gemm<Case<Float16, kSwizzle, 32, Left::kRegisters, false>>();
  check_gemm<Case<BFloat16, kSwizzle, 256, Left::kRegisters, true>>();
}

using Wgmma = OnHopper;
TEST_F(Wgmma, NoSwizzle) { check_every_order<Swizzle::kNone>(); }
TEST_F(Wgmma, Swizzle32) { check_every_order<Swizzle::k32>(); }
TEST_F(Wgmma, Swizzle64) { check_every_order<Swizzle::k64>(); }
TEST_F(Wgmma, Swizzle128) { check_every_order<Swizzle::k128>(); }

}  // namespace
}  // namespace anymask::tile
