#include "anymask/explain.h"

#include <cmath>

#include "api/staging.h"
#include "api/validate.h"
#include "ops/inspect.h"

namespace anymask {
namespace {

std::string percent(double share) { return text(std::round(1000 * share) / 10, "%"); }

/// GPU kernels copy what they cannot move in 16-byte chunks, and dequantise the FP8 that they do not read as it is.
void list_copies(Explanation& report, const Target& target, const AttentionInputs& inputs, const Kernel& kernel) {
  const bool reads_float8 = !std::holds_alternative<Launch<ForwardProblem>>(kernel.launch);
  const bool float8_gemm = !reads_float8 && kernel.takes.dtype == DType::kFloat8E4M3;
  const bool gathers = std::holds_alternative<Launch<gather::ForwardProblem>>(kernel.launch);
  const auto note = [&](const char* name, const Tensor& input, bool stays_float8) {
    const bool is_staged = !api::Staging::is_aligned(input);
    if (is_staged || api::Staging::is_widened(target, input) || (input.dtype == DType::kFloat8E4M3 && !stays_float8))
      report.copied.emplace_back(name);
    if (is_staged) report.advice.push_back(text("Make ", name, "'s rows contiguous, aligned multiples of 16 bytes."));
  };
  note("q", inputs.q, float8_gemm || gathers), note("k", inputs.k, float8_gemm || reads_float8),
      note("v", inputs.v, reads_float8);
}

template <class... Words>
void advise(Explanation& report, bool applies, const Words&... sentence) {
  if (applies) report.advice.push_back(text(sentence...));
}

// Each of these fills in the kernels and the tiles, and gives the forward kernel.

const Kernel& explain_tiles(Explanation& report, Executor& executor, const Target& target,
                            const ForwardProblem& forward) {
  const AttentionParams& attn = forward.attn;
  const planning::Shape& shape = attn.shape;
  const std::optional<decode::Problem> decode = decode::instead_of(forward);
  const Kernel& kernel = decode ? choose_variant<decode::Problem>(target, signature_of(*decode))
                                : choose_variant<ForwardProblem>(target, signature_of(forward));
  if (forward.q.dtype != DType::kFloat8E4M3)
    report.backward_variant = choose_variant<BackwardProblem>(target, signature_of(attn, forward.k, forward.v)).name;

  const TileCounts counts = count_pairs(executor, attn.plan, kernel.skips_together);
  const int64_t repeats = int64_t{shape.batch} * shape.heads / attn.plan.batch / attn.plan.heads;
  const double pairs = static_cast<double>(counts.computed) * kMaskTile * (decode ? shape.q_len : kMaskTile);
  report.tiles_visited = repeats * static_cast<int64_t>(counts.computed);
  report.tiles =
      int64_t{shape.batch} * shape.heads * round_up(attn.plan.rows, kernel.skips_together) * attn.plan.columns;
  if (pairs > 0) report.visible_share = static_cast<double>(counts.visible_pairs) / pairs;
  advise(report, counts.overflowed > 0, "Give the mask fewer partial tiles: ", counts.overflowed,
         " do not fit its plan, and are computed in every call.");
  advise(report, report.visible_share < 0.5 && shape.q_len > kMaskTile,
         "Order the tokens so that visible pairs fill whole tiles of ", kernel.skips_together * kMaskTile, " x 64.");
  return kernel;
}

const Kernel& explain_lists(Explanation& report, Executor& executor, const Target& target, const gather::Call& call) {
  const planning::PlannedLists& planned = std::get<planning::PlannedLists>(call.mask);
  const auto [kernel, backward, counts] = gather::forecast(executor, target, call);
  if (call.q.dtype != DType::kFloat8E4M3) {
    report.backward_variant = backward.name;
    if (!api::must_gather(target, {call.q, call.k, call.v}, call.attn) && api::fills_mask_tiles(planned)) {
      AttentionParams in_tiles = call.attn;
      in_tiles.plan = planning::plan_in_tiles(executor, planned);
      report.backward_variant = choose_variant<BackwardProblem>(target, signature_of(in_tiles, call.k, call.v)).name;
    }
  }
  report.tiles_visited = static_cast<int64_t>(counts.steps);
  report.tiles = call.attn.q_tile_count() * call.attn.plan.columns;
  if (counts.steps > 0)
    report.visible_share =
        static_cast<double>(counts.visible_pairs) / static_cast<double>(counts.steps * kMaskTile * kMaskTile);
  advise(report, report.visible_share < 0.5 && planned.lists.entries > 0,
         "Let more heads or queries share each list: a tile visits all keys that any of its rows lists.");
  return kernel;
}

}  // namespace

Explanation explain(const AttentionInputs& inputs, const AttentionOptions& options, const Context& context) {
  const auto& [q, k, v] = inputs;
  const planning::Shape shape = api::check_inputs(inputs);
  const Descales descales = api::check_descales(inputs, shape, options);
  const Target target = api::choose_backend(options.backend, inputs);
  AttentionOptions planned = options;
  const Mask* mask = std::get_if<Mask>(&options.mask);
  if (mask != nullptr) planned.mask = plan(*mask, q, k, options.kv_lengths, context), planned.kv_lengths = {};
  Executor executor(q.device, context);
  const api::PlannedCall call = api::plan_call(executor, shape, inputs, planned, target, true);
  const AttentionParams& attn = call.attn;
  Explanation report{.backend = target.backend, .visible_share = 1, .plan_bytes = std::get<Plan>(planned.mask).bytes()};
  if (q.elements() == 0 || k.elements() == 0) return report;

  AttentionInputs computed = inputs;
  if (api::Staging::is_widened(target, q)) computed.q.dtype = computed.k.dtype = computed.v.dtype = DType::kFloat32;
  const Kernel& kernel =
      call.lists ? explain_lists(report, executor, target, call.gathered(computed, descales))
                 : explain_tiles(report, executor, target,
                                 {attn, q, k, v, {}, {}, descales, options.batch_invariant, {}, options.fp8_probs});
  report.variant = kernel.name;
  list_copies(report, target, inputs, kernel);

  const Backend fastest = api::choose_backend(Backend::kAuto, inputs).backend;
  advise(report, fastest != target.backend, "Leave backend out, and '", fastest, "' runs.");
  advise(report, mask != nullptr && attn.plan.is_planned(), "If layers share this mask, plan it once.");
  advise(
      report, attn.has_score_mod() && kernel.takes.score_mod == ScoreModKind::kRuntime && kernel.arch > 70,
      "This kernel takes any mixture of score options, and is the slowest. To hide pairs, use a mask and not a bias.");
  advise(report, q.dtype == DType::kFloat32 && !q.device.is_cpu(), "Convert q, k and v to 16 bits, or use autocast.");
  const bool pads = kernel.arch == 90 || (kernel.arch > 0 && !call.lists);
  advise(report, pads && q.shape[3] < kernel.takes.dim, "Head dim ", q.shape[3], " is padded to ", kernel.takes.dim,
         ", which costs the same.");
  return report;
}

std::string to_string(const Explanation& explanation) {
  std::string result = text("back end  ", explanation.backend, "\nkernel    ",
                            explanation.variant.empty() ? "none" : explanation.variant);
  if (!explanation.backward_variant.empty()) result += text(", and ", explanation.backward_variant);
  result += text("\ntiles     ", explanation.tiles_visited, " of ", explanation.tiles, " visited; ",
                 percent(explanation.visible_share), " of their pairs are visible\nplan      ", explanation.plan_bytes,
                 " bytes\ncopied   ", explanation.copied.empty() ? " nothing" : "");
  for (const std::string& name : explanation.copied) result += text(" ", name);
  for (const std::string& sentence : explanation.advice) result += text("\nfaster    ", sentence);
  return result;
}

}  // namespace anymask
