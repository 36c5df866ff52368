// Each token draws a random rank, and those with the `keep` lowest are kept. Nothing is sorted or stored: the ranks
// are drawn again while a search closes in on the threshold, and once more to write the tokens in order.
#include "anymask/token_drop.h"
#include "core/check.h"
#include "core/for_each.h"
#include "core/philox.h"
#include "core/view.h"

namespace anymask::token_drop {
namespace {

struct SampleRow {
  using Workers = Team<kPassThreads>;
  View kept;
  int64_t batch;
  int length, keep;
  const int64_t* seed;

  /// Calls `use(token)` for each of this thread's tokens whose rank is below the threshold. A rank's low bits are the
  /// token itself, so that no two are equal.
  template <class Use>
  ANYMASK_HD void each_below(int64_t row, uint64_t threshold, Use use) const {
    const Range fours = Range{0, ceil_div(length, 4)}.split(Workers::rank(), Workers::size());
    for (int four = fours.begin; four < fours.end; ++four) {
      uint32_t random[4] = {static_cast<uint32_t>(four), static_cast<uint32_t>(row), static_cast<uint32_t>(row >> 32),
                            0};
      philox(random, static_cast<uint64_t>(*seed));
      ANYMASK_UNROLL
      for (int n = 0; n < 4; ++n) {
        const int token = 4 * four + n;
        if (token < length && (uint64_t{random[n]} << 30 | token) < threshold) use(token);
      }
    }
  }

  ANYMASK_HD void operator()(int64_t row) const {
    uint64_t low = 0, high = uint64_t{1} << 62, threshold = 0;
    int below_low = 0, below_high = length, own = 0;
    for (int below = 0; below != keep;) {
      // Ranks are uniform, so the search may interpolate.
      const double share = (keep - below_low + 0.5) / (below_high - below_low + 1);
      threshold = keep == length ? high : low + static_cast<uint64_t>(share * static_cast<double>(high - low));
      threshold = max(threshold, low + 1);
      own = 0;
      each_below(row, threshold, [&](int /*token*/) { ++own; });
      below = Workers::sum(own);
      (below < keep ? low : high) = threshold;
      (below < keep ? below_low : below_high) = below;
    }
    int place = Workers::sum_before(own);
    each_below(row, threshold, [&](int token) {
      const int64_t at = kept.offset(row / batch, row % batch, place++);
      kept.dtype == DType::kInt32 ? kept.as<int32_t>()[at] = token : kept.as<int64_t>()[at] = token;
    });
  }
};

}  // namespace

void sample(const Tensor& kept, int64_t length, const Tensor& seed, const Context& context) {
  Argument{"kept", kept}.is_index().has_rank(3, "[layers, batch, keep]").is_on(kept.device).is_writable();
  Argument{"seed", seed}.has_type(DType::kInt64).is_on(kept.device);
  require(seed.elements() == 1, "seed has shape ", seed.sizes(), ", but must be a single number");
  require(0 <= length && length <= kMaxLength, "length is ", length, ", but must be from 0 to ", kMaxLength);
  require(kept.shape[2] <= length, "keep is ", kept.shape[2], ", but there are only ", length, " tokens");
  const Executor executor(kept.device, context);
  for_each(executor, kept.shape[0] * kept.shape[1],
           SampleRow{View(kept), kept.shape[1], static_cast<int>(length), static_cast<int>(kept.shape[2]),
                     static_cast<const int64_t*>(seed.data)});
}

}  // namespace anymask::token_drop
