// Compiled once for each value of ANYMASK_ISA. The entry points are flattened, so that no shared inline function is
// emitted here, where the linker might pick it for a processor that lacks the instructions.
#include "cpu/kernels.h"

#include <algorithm>

#include "cpu/backward.h"
#include "cpu/decode.h"
#include "cpu/gather.h"
#include "cpu/renormalise.h"

namespace anymask::cpu::ANYMASK_ISA {

constexpr size_t kWorkspaceBytes =
    std::max({sizeof(ForwardWorkspace), sizeof(BackwardWorkspace), sizeof(DecodeWorkspace), sizeof(ScoresWorkspace),
              sizeof(GatherWorkspace)});

const Kernels kKernels{ANYMASK_ISA_NAME, kWorkspaceBytes, forward,           backward,
                       decode,           key_weights,     renormalise,       gather_forward,
                       gather_backward,  gather_weights,  gather_renormalise};

}  // namespace anymask::cpu::ANYMASK_ISA
