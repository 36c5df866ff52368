// Chooses the instruction set, and deals the work to threads.
#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "attention/backend.h"
#include "attention/backward_preprocess.h"
#include "core/check.h"
#include "cpu/kernels.h"

namespace anymask::cpu {
namespace {

/// The widest that the processor has, unless ANYMASK_CPU_ISA names another.
const Kernels& choose_kernels() {
  std::vector<const Kernels*> usable{&baseline::kKernels};
#if ANYMASK_X86
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back(&avx2::kKernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    usable.push_back(&avx512::kKernels);
  }
#endif
  const char* wanted = std::getenv("ANYMASK_CPU_ISA");
  if (wanted == nullptr || *wanted == '\0') return *usable.back();
  std::string names;
  for (const Kernels* kernels : usable) {
    if (std::string_view(kernels->instruction_set) == wanted) return *kernels;
    names += text(" ", kernels->instruction_set);
  }
  throw ValueError(text("ANYMASK_CPU_ISA is ", wanted, ", but this processor runs only:", names));
}

const Kernels& kernels() {
  static const Kernels& chosen = choose_kernels();
  return chosen;
}

/// Runs `task(index, thread, workspace)` with a workspace for each thread.
template <class Task>
void run_with_workspaces(Executor& executor, int64_t count, Task task) {
  const auto bytes = static_cast<int64_t>(round_up(kernels().workspace_bytes, 64));
  auto* workspaces = executor.scratch<std::byte>(bytes * executor.threads());
  executor.run_tasks(count, [&](int64_t index, int thread) { task(index, thread, workspaces + thread * bytes); });
}

/// Runs a kernel on each of so many tiles of each query head.
template <class Problem>
void run_on_tiles(Executor& executor, const Problem& problem, int tiles,
                  void (*kernel)(const Problem&, int batch, int head, int tile, void* workspace)) {
  const planning::Shape& shape = problem.attn.shape;
  run_with_workspaces(
      executor, int64_t{shape.batch} * shape.heads * tiles, [&](int64_t index, int /*thread*/, void* workspace) {
        const Index4 at(index, shape.heads, tiles);
        kernel(problem, static_cast<int>(at.a), static_cast<int>(at.b), static_cast<int>(at.c), workspace);
      });
}

void forward(Executor& executor, const ForwardProblem& problem, const Target& /*target*/) {
  run_on_tiles(executor, problem, problem.attn.plan.tile_index<Major::kQuery>().tiles, kernels().forward);
}

void key_weights(Executor& executor, const KeyWeightsProblem& problem, const Target& /*target*/) {
  run_on_tiles(executor, problem, problem.attn.plan.columns, kernels().key_weights);
}

void renormalise(Executor& executor, const RenormaliseProblem& problem, const Target& /*target*/) {
  run_on_tiles(executor, problem, problem.attn.plan.rows, kernels().renormalise);
}

/// Adds up `shares` arrays of [key, padded dim], which lie `stride` apart, into some keys of one head.
void write_sums(const Tensor& to, int64_t batch, int64_t head, Range keys, const float* sums, int shares,
                int64_t stride, float factor) {
  const View view(to);
  const int64_t dim = to.shape[3];
  for (int key = keys.begin; key < keys.end; ++key) {
    for (int64_t d = 0; d < dim; ++d) {
      float total = 0;
      for (int share = 0; share < shares; ++share) total += sums[share * stride + key * round_up(dim, kPadding) + d];
      view.store(view.offset(batch, head, key, d), total * factor);
    }
  }
}

/// A task owns a key head. Where there are too few to go round, several share its queries, each with sums of its own.
void backward(Executor& executor, const BackwardProblem& problem, const Target& target) {
  const AttentionParams& attn = problem.attn;
  preprocess_backward(executor, attn, problem.preprocess);
  run(executor, target, RenormaliseProblem{attn, problem.q, problem.k, problem.preprocess.statistics, nullptr});
  const planning::Shape& shape = attn.shape;
  const int64_t heads = int64_t{shape.batch} * shape.kv_heads;
  const auto shares =
      static_cast<int>(std::min(ceil_div(int64_t{executor.threads()}, heads), int64_t{attn.group()} * attn.plan.rows));
  const int64_t dk_floats = shape.kv_len * round_up(problem.k.shape[3], kPadding);
  const int64_t floats = dk_floats + shape.kv_len * round_up(problem.v.shape[3], kPadding);
  auto* sums = executor.scratch<float>(floats * (shares == 1 ? executor.threads() : heads * shares));
  const auto write_head = [&](int64_t batch_head, Range keys, const float* own) {
    const int64_t batch = batch_head / shape.kv_heads, head = batch_head % shape.kv_heads;
    write_sums(problem.dk, batch, head, keys, own, shares, floats, attn.score_options.scale);
    write_sums(problem.dv, batch, head, keys, own + dk_floats, shares, floats, 1);
  };

  run_with_workspaces(executor, heads * shares, [&](int64_t index, int thread, void* workspace) {
    const Index4 at(index, shape.kv_heads, shares);
    float* own = sums + floats * (shares == 1 ? thread : index);
    std::fill_n(own, floats, 0.0F);
    const Share share{static_cast<int>(at.a), static_cast<int>(at.b), static_cast<int>(at.c), shares};
    kernels().backward(problem, share, {own, own + dk_floats}, workspace);
    if (shares == 1) write_head(index, {0, shape.kv_len}, own);
  });
  if (shares == 1) return;
  executor.run_tasks(heads * shares, [&](int64_t index, int /*thread*/) {
    const int64_t batch_head = index / shares;
    write_head(batch_head, Range{0, shape.kv_len}.split(static_cast<int>(index % shares), shares),
               sums + floats * shares * batch_head);
  });
}

/// Always batch invariant, which also keeps the result independent of the number of threads.
void decode(Executor& executor, const decode::Problem& given, const Target& /*target*/) {
  constexpr int kTasksPerThread = 8;
  decode::Problem problem = given;
  problem.batch_invariant = true;
  auto schedule = decode::StreamK::make(problem, kDecodeRows, kTasksPerThread * executor.threads());
  const auto results = decode::Outputs::make(executor, problem, schedule);
  const std::vector<decode::Start> starts = decode::find_starts(problem.call, schedule);
  run_with_workspaces(executor, schedule.ctas(), [&](int64_t cta, int /*thread*/, void* workspace) {
    schedule.for_each_work_tile(
        problem.call, static_cast<int>(cta), starts[cta], true,
        [&](const decode::WorkTile& work) { kernels().decode(problem, results, work, workspace); });
  });
  decode::combine_splits(executor, problem.call, schedule, results);
}

template <class Problem, auto kKernel>
void run_gather(Executor& executor, const Problem& problem, const Target& /*target*/) {
  const gather::Schedule schedule(problem.call, kMaskTile);
  run_with_workspaces(executor, schedule.count(), [&](int64_t index, int /*thread*/, void* workspace) {
    const gather::WorkTile work = schedule.at(problem.call, static_cast<int>(index));
    if (!work.rows.empty()) (kernels().*kKernel)(problem, work, workspace);
  });
}

/// A task owns one copy of the sums of one KV head, and takes its work tiles in order. So the sums need no atomics.
void gather_backward(Executor& executor, const gather::BackwardProblem& problem, const Target& /*target*/) {
  const gather::Schedule schedule(problem.call, kMaskTile);
  const int copies = problem.sums.copies, kv_heads = problem.sums.heads;
  std::vector<std::vector<int>> of_head(static_cast<size_t>(problem.call.attn.shape.batch) * kv_heads);
  for (int index = 0; index < schedule.count(); ++index) {
    const gather::WorkTile work = schedule.at(problem.call, index);
    if (!work.rows.empty()) of_head[work.batch * kv_heads + work.kv_head].push_back(index);
  }
  run_with_workspaces(executor, std::ssize(of_head) * copies, [&](int64_t task, int /*thread*/, void* workspace) {
    const std::vector<int>& indices = of_head[task / copies];
    const auto copy = static_cast<int>(task % copies);
    for (size_t n = copy; n < indices.size(); n += copies)
      kernels().gather_backward(problem, schedule.at(problem.call, indices[n]), copy, workspace);
  });
}

}  // namespace

BackendStatus status(Device device) {
  if (!device.is_cpu()) return {Backend::kCpu, false, text("the tensors are on ", device)};
  return {Backend::kCpu, true, text(kernels().instruction_set, " instructions")};
}

Target target() {
  const auto named = [](const char* pass) { return text("cpu_", pass, "_", kernels().instruction_set); };
  static const std::vector<Kernel> table{
      {named("forward"), forward},
      {named("backward"), backward},
      {named("decode"), decode},
      {named("key_weights"), key_weights},
      {named("renormalise"), renormalise},
      {named("gather_forward"), run_gather<gather::ForwardProblem, &Kernels::gather_forward>},
      {named("gather_backward"), gather_backward},
      {named("gather_weights"), run_gather<gather::WeightsProblem, &Kernels::gather_weights>},
      {named("gather_renormalise"), run_gather<gather::RenormaliseProblem, &Kernels::gather_renormalise>}};
  return {Backend::kCpu, table};
}

}  // namespace anymask::cpu
