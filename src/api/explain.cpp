#include "anymask/explain.h"

#include <cmath>

#include "api/staging.h"
#include "api/validate.h"
#include "ops/inspect.h"

namespace anymask {
namespace {

std::string percent(double share) { return text(std::round(1000 * share) / 10, "%"); }

/// GPU kernels copy what they cannot move in 16-byte chunks, and dequantise the FP8 that they do not multiply as it is.
void list_copies(Explanation& report, const AttentionInputs& inputs, const Kernel& kernel, bool is_decode) {
  const bool float8_gemm = !is_decode && kernel.takes.dtype == DType::kFloat8E4M3;
  const auto note = [&](const char* name, const Tensor& input, bool stays_float8) {
    const bool is_staged = !api::Staging::fits(input);
    if (is_staged || (input.dtype == DType::kFloat8E4M3 && !stays_float8)) report.copied.emplace_back(name);
    if (is_staged) report.advice.push_back(text("Make ", name, "'s rows contiguous, aligned multiples of 16 bytes."));
  };
  note("q", inputs.q, float8_gemm), note("k", inputs.k, float8_gemm || is_decode), note("v", inputs.v, is_decode);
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
  const AttentionParams attn = api::make_params(executor, shape, q, planned, target.token_order());
  Explanation report{.backend = target.backend, .visible_share = 1, .plan_bytes = std::get<Plan>(planned.mask).bytes()};
  if (q.elements() == 0 || k.elements() == 0) return report;

  const ForwardProblem forward{attn, q, k, v, {}, {}, descales, options.batch_invariant};
  const std::optional<decode::Problem> decode = decode::instead_of(forward);
  const Kernel& kernel = decode ? choose_variant<decode::Problem>(target, signature_of(*decode))
                                : choose_variant<ForwardProblem>(target, signature_of(forward));
  report.variant = kernel.name;
  if (q.dtype != DType::kFloat8E4M3)
    report.backward_variant = choose_variant<BackwardProblem>(target, signature_of(attn, k, v)).name;

  const TileCounts counts = count_pairs(executor, attn.plan, kernel.skips_together);
  const int64_t repeats = int64_t{shape.batch} * shape.heads / attn.plan.batch / attn.plan.heads;
  const double pairs = static_cast<double>(counts.computed) * kMaskTile * (decode ? shape.q_len : kMaskTile);
  report.tiles_visited = repeats * static_cast<int64_t>(counts.computed);
  report.tiles =
      int64_t{shape.batch} * shape.heads * round_up(attn.plan.rows, kernel.skips_together) * attn.plan.columns;
  if (pairs > 0) report.visible_share = static_cast<double>(counts.visible_pairs) / pairs;

  list_copies(report, inputs, kernel, decode.has_value());
  const auto advise = [&](bool applies, const auto&... sentence) {
    if (applies) report.advice.push_back(text(sentence...));
  };
  const Backend fastest = api::choose_backend(Backend::kAuto, inputs).backend;
  advise(fastest != target.backend, "Leave backend out, and '", fastest, "' runs.");
  advise(mask != nullptr && attn.plan.is_planned(), "If layers share this mask, plan it once.");
  advise(counts.overflowed > 0, "Give the mask fewer partial tiles: ", counts.overflowed,
         " do not fit its plan, and are computed in every call.");
  advise(report.visible_share < 0.5 && shape.q_len > kMaskTile,
         "Order the tokens so that visible pairs fill whole tiles of ", kernel.skips_together * kMaskTile, " x 64.");
  advise(
      attn.score_mod() != ScoreModKind::kIdentity && !q.device.is_cpu(),
      "Without a bias, ALiBi, softcap, dropout or a scale below 0, a faster kernel runs. To hide pairs, use a mask.");
  advise(q.shape[3] < kernel.takes.dim && !q.device.is_cpu(), "Head dim ", q.shape[3], " is padded to ",
         kernel.takes.dim, ", which costs the same.");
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
