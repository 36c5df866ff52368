#include "plan/lowering.h"

#include <gtest/gtest.h>

#include "anymask/anymask.h"

namespace anymask::planning {
namespace {

TEST(Lowering, TakesAChainAsDeepAsAMaskMayBeLarge) {
  Mask mask = masks::causal();
  const Mask wide = masks::window(2, {}), narrow = masks::prefix(1);
  for (int n = 1; n < mask::kMaxSize / 2; ++n) mask = (mask & wide) | narrow;
  EXPECT_EQ(lower_mask(mask, {1, 1, 1, 8, 8}, {}).terms.size(), mask::kMaxSize - 1);
  EXPECT_TRUE(to_string(mask).ends_with(" & window(2, None)) | prefix(1)"));
  EXPECT_THROW(mask & mask, ValueError);
}

}  // namespace
}  // namespace anymask::planning
