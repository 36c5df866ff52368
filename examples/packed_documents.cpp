// Attention over two packed documents, from C++. For a GPU, give pointers to its memory and Device::cuda().
#include <anymask/anymask.h>

#include <cstdint>
#include <iostream>
#include <vector>

int main() {
  using anymask::DType;
  using anymask::Tensor;
  namespace masks = anymask::masks;
  constexpr int64_t kLength = 6;
  const auto cpu = anymask::Device::cpu();

  // All scores are equal, so each token gets the mean of the values that it sees.
  const std::vector<int32_t> ids = {0, 0, 0, 0, 1, 1};
  const std::vector<float> ones(kLength, 1), values = {2, 4, 6, 8, 100, 200};
  std::vector<float> result(kLength);
  const auto head = [&](const std::vector<float>& data) {
    return Tensor(data.data(), DType::kFloat32, cpu, {1, 1, kLength, 1});
  };

  const anymask::Mask mask = masks::causal() & masks::documents(Tensor(ids.data(), DType::kInt32, cpu, {1, kLength}));
  const anymask::Plan plan = anymask::plan(mask, head(ones), head(ones));  // once, for every layer
  anymask::attention({.q = head(ones), .k = head(ones), .v = head(values)}, {.out = head(result)}, {.mask = plan});

  std::cout << to_string(mask) << " gives";
  for (const float value : result) std::cout << ' ' << value;
  std::cout << '\n';
}
