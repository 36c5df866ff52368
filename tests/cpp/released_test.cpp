// The C++ API of release 0.1.0, which later releases keep. Most of it is checked by compiling.
#include <gtest/gtest.h>

#include <type_traits>

#include "anymask/anymask.h"

namespace anymask {
namespace {

/// Each call has the fewest arguments and then the most, and each struct has all of its fields, in order.
[[maybe_unused]] void use_everything(const Tensor& x, const OptionalTensor& maybe, Mask mask, const Plan& planned) {
  const Context on{.stream = Stream{}, .threads = 1, .allocator = Allocator{}};
  const AttentionInputs inputs{.q = x, .k = x, .v = x};
  const AttentionOutputs outputs{.out = x, .lse = maybe};
  const AttentionGradients gradients{.q = x, .k = x, .v = x, .bias = maybe, .sinks = maybe};
  const AttentionOptions options{.mask = planned,
                                 .kv_lengths = x,
                                 .scale = 1.0,
                                 .softcap = 1.0,
                                 .bias = x,
                                 .alibi_slopes = x,
                                 .sinks = x,
                                 .dropout_p = 0.5,
                                 .dropout_seed = x,
                                 .deterministic = true,
                                 .backend = Backend::kAuto,
                                 .q_scale = x,
                                 .k_scale = x,
                                 .v_scale = x,
                                 .batch_invariant = true};
  [[maybe_unused]] const AttentionOptions by_position{mask, x,    1.0,           1.0, x, x, x,   0.5,
                                                      x,    true, Backend::kCpu, x,   x, x, true};
  const PagedCache cache{.k = x, .v = x, .page_table = x, .kv_lengths = x, .q_offsets = maybe};
  const NewTokens tokens{.k = x, .v = maybe, .k_scale = maybe, .v_scale = maybe};
  const formats::Packing packing{
      .format = formats::Format::kTrtLlm, .q_lengths = x, .kv_lengths = x, .warps = {{1, 2}}};

  attention(inputs, outputs), attention(inputs, outputs, options, on);
  attention_backward(inputs, outputs, outputs, gradients),
      attention_backward(inputs, outputs, outputs, gradients, options, on);
  paged_attention(x, cache, outputs), paged_attention(x, cache, outputs, options, on);
  append_to_cache(tokens, cache), append_to_cache(tokens, cache, on);
  key_weights(x, x, x, x), key_weights(x, x, x, x, options, on);
  merge({&outputs, 1}, outputs), merge({&outputs, 1}, outputs, on);
  merge_backward(outputs, outputs, outputs, outputs), merge_backward(outputs, outputs, outputs, outputs, on);
  plan(mask, x, x), plan(mask, x, x, maybe, on), to_dense(mask, x), to_dense(mask, x, on);
  planned.device(), planned.bytes(), planned.batch(), planned.layout(), planned.storage();
  [[maybe_unused]] const auto [empty, mixed, full, unstored, visible_pairs, bytes] = stats(planned, on);
  stats(planned).visible_share();
  density(planned, 0, 0, x), density(planned, 0, 0, x, on), count_tiles(planned, 64, x),
      count_tiles(planned, 64, x, on);
  formats::word_count(x, packing), formats::word_count(x, packing, on), formats::word_type(packing.format);
  formats::pack(x, packing, x), formats::pack(x, packing, x, on);
  token_drop::sample(x, 1, x), token_drop::sample(x, 1, x, on);
  token_drop::gather(x, x, x), token_drop::gather(x, x, x, on);
  token_drop::gather_backward(x, x, x), token_drop::gather_backward(x, x, x, on);
  token_drop::scatter(x, x, x, x), token_drop::scatter(x, x, x, x, on);
  token_drop::scatter_backward(x, x, x, x), token_drop::scatter_backward(x, x, x, x, on);
  token_drop::crop_mask(x, x), token_drop::crop_mask(x, x, on), token_drop::slice_mask(x, x, x),
      token_drop::slice_mask(x, x, x, on);

  using namespace masks;
  const Predicate f = [](int, int, int, int) { return true; };
  mask = causal() & causal(Align::kBottomRight) & causal(Align::kTopLeft) & sliding_window(1) &
         window(1, std::nullopt) & chunked(1);
  mask = prefix(1) | prefix(x) | padding(x) | padding(x, maybe) | keys(x) | documents(x) | documents(x, maybe);
  mask = documents_from_positions(x) | ragged(x) | ragged(x, maybe, mask) | intervals(x, x) | blocks(x, 1, 1);
  mask = neighborhood({1}, {1}) | tree(x) | tree(x, maybe) | dense(x) | bit_rows(x) | from_function(f);
  mask = from_function(f, 1, 1) | packed(x, packing) | packed(x, packing, on) | ~mask.select(x, 1).select(x, 1, maybe);
  mask.node();
}

static_assert(std::is_base_of_v<std::invalid_argument, ValueError> &&
              std::is_base_of_v<std::invalid_argument, TypeError>);

TEST(Released, EnumeratorsKeepTheirValuesAndNames) {
  const auto names = [](auto last) {
    std::string all;
    for (int n = 0; n <= static_cast<int>(last); ++n) all += to_string(static_cast<decltype(last)>(n)) + ' ';
    return all;
  };
  EXPECT_EQ(names(Backend::kCpu), "auto hopper portable cpu ");
  EXPECT_EQ(names(formats::Format::kFlashInfer), "fmha_v1 fmha_v1_volta trtllm flashinfer ");
  EXPECT_EQ(names(DType::kFloat8E4M3),
            "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 float8_e4m3fn ");
  EXPECT_EQ(backend_named("portable"), Backend::kPortable);
  const auto [backend, available, detail] = backends().back();
  EXPECT_TRUE(backend == Backend::kCpu && available && !detail.empty());
}

TEST(Released, ATensorIsAView) {
  const Tensor x = Tensor(nullptr, DType::kInt32, Device::cuda(1), {2, 3}, {1, 2}).unsqueeze(0).transpose(1, 2);
  EXPECT_EQ(to_string(x), "int32[1, 3, 2]");
  EXPECT_EQ(to_string(x.device), "cuda:1");
  EXPECT_EQ(std::tuple(x.rank, x.elements(), x.strides[1], x.sizes().size(), size_of(x.dtype)),
            std::tuple(3, 6, 2, 3U, 4));
}

}  // namespace
}  // namespace anymask
