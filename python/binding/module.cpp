// anymask._C: the C++ API, one call for one. python/anymask/_C.pyi has the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "anymask/anymask.h"
#include "api/validate.h"
#include "core/check.h"
#include "plan/planner.h"
#include "tensor_caster.h"

namespace nb = nanobind;

namespace anymask {
namespace {

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;
using Outputs = std::tuple<Tensor, OptionalTensor, OptionalTensor>;
using Part = std::pair<Tensor, OptionalTensor>;
using LayoutPointer = std::shared_ptr<planning::Layout>;

AttentionOutputs unpack(const Outputs& outputs) { return {get<0>(outputs), get<1>(outputs), get<2>(outputs)}; }
AttentionOutputs unpack(const Part& part) { return {part.first, part.second}; }

/// GPU memory comes from `allocate(bytes, device)`, which returns a PyTorch tensor.
Context make_context(uintptr_t stream, int threads, nb::handle allocate) {
  Context context{bits_as<Stream>(stream), threads};
  if (allocate.is_none()) return context;
  context.allocator = [allocate](size_t bytes, Device device) {
    const nb::gil_scoped_acquire gil;
    nb::object tensor = allocate(bytes, device.index);
    void* data = bits_as<void*>(nb::cast<uintptr_t>(tensor.attr("data_ptr")()));
    return std::shared_ptr<void>(data, [owner = tensor.release()](void* /*data*/) {
      const nb::gil_scoped_acquire gil;
      owner.dec_ref();
    });
  };
  return context;
}

void bind_masks(nb::module_& module) {
  nb::class_<Mask>(module, "Mask").def("__repr__", [](const Mask& mask) { return to_string(mask); });
  module.def("causal", [](int top_left) {
    return masks::causal(top_left != 0 ? masks::Align::kTopLeft : masks::Align::kBottomRight);
  });
  module.def("sliding_window", masks::sliding_window);
  module.def("window", masks::window);
  module.def("chunked", masks::chunked);
  module.def("prefix", nb::overload_cast<int64_t>(masks::prefix));
  module.def("prefix", nb::overload_cast<const Tensor&>(masks::prefix));
  module.def("padding", masks::padding);
  module.def("keys", masks::keys);
  module.def("documents", masks::documents);
  module.def("documents_from_positions", masks::documents_from_positions);
  module.def("ragged", [](const Tensor& q_offsets, const OptionalTensor& kv_offsets, const std::optional<Mask>& each) {
    return masks::ragged(q_offsets, kv_offsets, each.value_or(Mask()));
  });
  module.def("intervals", masks::intervals);
  module.def("blocks", masks::blocks);
  module.def("indices", masks::indices);
  module.def("neighborhood", masks::neighborhood);
  module.def("natten", [](const std::vector<int64_t>& shape, const std::vector<int64_t>& kernel_size,
                          const std::vector<int64_t>& stride, const std::vector<int64_t>& dilation,
                          const std::vector<int64_t>& causal) {
    return masks::natten(shape, kernel_size, stride, dilation, std::vector<bool>(causal.begin(), causal.end()));
  });
  module.def("with_global_tokens", masks::with_global_tokens);
  module.def("tree", masks::tree);
  module.def("dense", masks::dense);
  module.def("bit_rows", masks::bit_rows);
  // Python turns its functions into bit_rows before planning. This one stands in for them when a mask is printed.
  module.def("from_function", [] { return masks::from_function([](int, int, int, int) { return false; }); });
  module.def("read_outermost", mask::read_outermost);
  module.def("select", &Mask::select);
  module.def("all_of", [](const Mask& a, const Mask& b) { return a & b; });
  module.def("any_of", [](const Mask& a, const Mask& b) { return a | b; });
  module.def("negation", [](const Mask& a) { return ~a; });
  module.attr("max_mask_size") = mask::kMaxSize;
  module.def("to_dense", to_dense, WithoutGil());
}

/// Python owns a plan's storage, so that PyTorch can trace, move and free it. Planning is therefore in two steps.
void bind_plans(nb::module_& module) {
  const auto lowered_of = [](const std::optional<Mask>& mask, const OptionalTensor& kv_lengths, const Tensor& q,
                             const Tensor& k, const OptionalTensor& q_offsets) {
    return planning::lower_around_lists(mask.value_or(Mask()), api::check_queries_and_keys(q, k),
                                        {kv_lengths, q_offsets});
  };
  nb::class_<planning::Layout>(module, "Layout")
      .def_ro("bytes", &planning::Layout::bytes)
      .def_ro("batch", &planning::Layout::batch);
  module.def("lay_out", [=](const std::optional<Mask>& mask, const OptionalTensor& kv_lengths, const Tensor& q,
                            const Tensor& k, const OptionalTensor& q_offsets) {
    return std::make_shared<planning::Layout>(planning::make_layout(lowered_of(mask, kv_lengths, q, k, q_offsets)));
  });
  module.def(
      "fill_plan",
      [=](const std::optional<Mask>& mask, const OptionalTensor& kv_lengths, const Tensor& q, const Tensor& k,
          const OptionalTensor& q_offsets, const Tensor& storage, const Context& context) {
        const planning::LoweredMask lowered = lowered_of(mask, kv_lengths, q, k, q_offsets);
        const planning::Layout layout = planning::make_layout(lowered);
        planning::check_device(lowered, storage.device);
        Argument{"the plan's storage", storage}.has_shape({static_cast<int64_t>(layout.bytes)});
        Executor executor(storage.device, context);
        planning::build(executor, lowered, layout, storage.data);
      },
      WithoutGil());
  module.def("density", density, WithoutGil());
  module.def("count_tiles", count_tiles, WithoutGil());
  module.def(
      "stats",
      [](const Plan& plan, const Context& context) {
        const PlanStats own = stats(plan, context);
        return std::tuple(own.empty, own.mixed, own.full, own.unstored, own.visible_pairs, own.visible_share(),
                          own.bytes);
      },
      WithoutGil());
  nb::class_<Plan>(module, "Plan")
      .def_prop_ro("batch", &Plan::batch)
      .def("__init__", [](Plan* self, const LayoutPointer& layout, const Tensor& storage) {
        Argument{"the plan's storage", storage}
            .has_type(DType::kUInt8)
            .is_on(storage.device)
            .has_shape({static_cast<int64_t>(layout->bytes)});
        new (self) Plan(layout, std::shared_ptr<void>(std::shared_ptr<void>(), storage.data), storage.device);
      });
}

void bind_attention(nb::module_& module) {
  nb::class_<AttentionOptions>(module, "Options")
      .def("__init__",
           [](AttentionOptions* self, const std::variant<Mask, Plan>& mask) { new (self) AttentionOptions{mask}; })
      .def("__init__",
           [](AttentionOptions* self, const std::optional<std::variant<Mask, Plan>>& mask,
              const OptionalTensor& kv_lengths, const OptionalTensor& bias, const OptionalTensor& alibi_slopes,
              const OptionalTensor& sinks, const OptionalTensor& seed, const OptionalTensor& q_scale,
              const OptionalTensor& k_scale, const OptionalTensor& v_scale, std::optional<double> scale,
              std::optional<double> softcap, double dropout_p, bool deterministic, bool batch_invariant,
              std::string_view backend, const OptionalTensor& relative_bias, std::optional<int64_t> relative_origin,
              const OptionalTensor& q_positions, const OptionalTensor& kv_positions, bool fp8_probs, bool allow_tf32) {
             new (self) AttentionOptions{mask.value_or(Mask()),
                                         kv_lengths,
                                         scale,
                                         softcap,
                                         bias,
                                         alibi_slopes,
                                         sinks,
                                         dropout_p,
                                         seed,
                                         deterministic,
                                         backend_named(backend),
                                         q_scale,
                                         k_scale,
                                         v_scale,
                                         batch_invariant,
                                         relative_bias,
                                         relative_origin,
                                         allow_tf32,
                                         fp8_probs,
                                         q_positions,
                                         kv_positions};
           });
  module.def(
      "attention",
      [](const Tensor& q, const Tensor& k, const Tensor& v, const Outputs& outputs, const AttentionOptions& options,
         const Context& context) { attention({q, k, v}, unpack(outputs), options, context); },
      WithoutGil());
  module.def(
      "explain",
      [](const Tensor& q, const Tensor& k, const Tensor& v, const std::vector<std::string>& cast,
         const AttentionOptions& options, const Context& context) {
        Explanation own = explain({q, k, v}, options, context);
        for (const std::string& name : cast) {  // by autocast, before the core saw them
          if (std::count(own.copied.begin(), own.copied.end(), name) == 0) own.copied.push_back(name);
        }
        return std::tuple(to_string(own.backend), own.variant, own.backward_variant, own.tiles_visited, own.tiles,
                          own.visible_share, own.plan_bytes, own.copied, own.advice, to_string(own));
      },
      WithoutGil());
  module.def(
      "attention_backward",
      [](const Tensor& q, const Tensor& k, const Tensor& v, const Outputs& outputs, const Outputs& d_outputs,
         const std::tuple<Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor, OptionalTensor>& gradients,
         const AttentionOptions& options, const Context& context) {
        const auto& [dq, dk, dv, d_bias, d_sinks, d_relative_bias] = gradients;
        attention_backward({q, k, v}, unpack(outputs), unpack(d_outputs),
                           {dq, dk, dv, d_bias, d_sinks, d_relative_bias}, options, context);
      },
      WithoutGil());
  module.def(
      "merge",
      [](const std::vector<Part>& given, const Part& merged, const Context& context) {
        std::vector<AttentionOutputs> parts(given.size());
        std::transform(given.begin(), given.end(), parts.begin(), [](const Part& part) { return unpack(part); });
        merge(parts, unpack(merged), context);
      },
      WithoutGil());
  module.def(
      "merge_backward",
      [](const Part& part, const Part& merged, const Part& d_merged, const Part& d_part, const Context& context) {
        merge_backward(unpack(part), unpack(merged), unpack(d_merged), unpack(d_part), context);
      },
      WithoutGil());
}

void bind_serving(nb::module_& module) {
  using Cache =
      std::tuple<Tensor, Tensor, Tensor, Tensor, OptionalTensor, OptionalTensor, std::optional<int64_t>, int64_t>;
  const auto cache_of = [](const Cache& cache) {
    return std::apply([](const auto&... fields) { return PagedCache{fields...}; }, cache);
  };
  module.def(
      "paged_attention",
      [=](const Tensor& q, const Cache& cache, const Outputs& outputs, const AttentionOptions& options,
          const Context& context) { paged_attention(q, cache_of(cache), unpack(outputs), options, context); },
      WithoutGil());
  module.def("check_paged_attention",
             [=](const Tensor& q, const Cache& cache, const AttentionOptions& options, const Context& context) {
               api::check_paged_attention(q, cache_of(cache), options, context);
             });
  module.def(
      "append_to_cache",
      [=](const Tensor& k, const OptionalTensor& v, const OptionalTensor& k_scale, const OptionalTensor& v_scale,
          const Cache& cache,
          const Context& context) { append_to_cache({k, v, k_scale, v_scale}, cache_of(cache), context); },
      WithoutGil());
  module.def(
      "append_to_slots",
      [](const Tensor& k, const OptionalTensor& v, const OptionalTensor& k_scale, const OptionalTensor& v_scale,
         const Tensor& k_cache, const Tensor& v_cache, const Tensor& slots,
         const Context& context) { append_to_slots({k, v, k_scale, v_scale}, k_cache, v_cache, slots, context); },
      WithoutGil());
  module.def("key_weights", key_weights, WithoutGil());
  module.def("index_weights", index_weights, WithoutGil());
}

void bind_formats(nb::module_& module) {
  using Warps = std::optional<std::array<int64_t, 2>>;
  const auto packing = [](int format, const Tensor& q_lengths, const Tensor& kv_lengths, const Warps& warps) {
    return formats::Packing{static_cast<formats::Format>(format), q_lengths, kv_lengths, warps};
  };
  const nb::class_<formats::Packing> opaque(module, "Packing");
  module.def("packing", packing);
  module.def("word_count", formats::word_count, WithoutGil());
  module.def("pack", formats::pack, WithoutGil());
  // Python makes the core's mask again for each plan, but checks the number of words just once.
  module.def("check_packed", masks::packed, WithoutGil());
  module.def("packed", [=](const Tensor& words, int format, const Tensor& q_lengths, const Tensor& kv_lengths,
                           const Warps& warps) {
    return mask::packed_without_waiting(words, packing(format, q_lengths, kv_lengths, warps));
  });
}

void bind_token_drop(nb::module_& module) {
  module.def("sample", token_drop::sample, WithoutGil());
  module.def("gather", token_drop::gather, WithoutGil());
  module.def("gather_backward", token_drop::gather_backward, WithoutGil());
  module.def("scatter", token_drop::scatter, WithoutGil());
  module.def("scatter_backward", token_drop::scatter_backward, WithoutGil());
  module.def("crop_mask", token_drop::crop_mask, WithoutGil());
  module.def("slice_mask", token_drop::slice_mask, WithoutGil());
}

void translate_errors(const std::exception_ptr& error, void* /*payload*/) {
  try {
    std::rethrow_exception(error);
  } catch (const TypeError& type_error) {
    PyErr_SetString(PyExc_TypeError, type_error.what());
  }
}

void bind(nb::module_& module) {
  nb::set_leak_warnings(false);  // cached layouts live as long as the interpreter
  nb::register_exception_translator(translate_errors);
  module.attr("version") = ANYMASK_VERSION;
  module.attr("max_tiled_dim") = kMaxTiledDim;
  nb::list types;
  for (int code = 0; code <= static_cast<int>(DType::kFloat8E4M3); ++code)
    types.append(to_string(static_cast<DType>(code)));
  module.attr("element_types") = types;

  nb::class_<Context>(module, "Context")
      .def("__init__", [](Context* self, uintptr_t stream, int threads, const std::optional<nb::callable>& allocate) {
        new (self) Context(make_context(stream, threads, allocate ? nb::handle(*allocate) : nb::none()));
      });
  module.def("backends", [] {
    std::vector<std::tuple<std::string, bool, std::string>> rows;
    for (const BackendStatus& status : backends())
      rows.emplace_back(to_string(status.backend), status.available, status.detail);
    return rows;
  });
  bind_masks(module);
  bind_plans(module);
  bind_attention(module);
  bind_serving(module);
  bind_formats(module);
  bind_token_drop(module);
}

}  // namespace
}  // namespace anymask

NB_MODULE(_C, module) { anymask::bind(module); }  // NOLINT: the macro's own code
