// Compiled once for each value of ANYMASK_ISA. The entry points are flattened, so that no shared inline function is
// emitted here, where the linker might pick it for a processor that lacks the instructions.
#include "backends/cpu/kernels.h"

#include "backends/cpu/backward.h"
#include "backends/cpu/forward.h"

namespace anymask::cpu::ANYMASK_ISA {

const Kernels kKernels{ANYMASK_ISA_NAME, greater(sizeof(ForwardWorkspace), sizeof(BackwardWorkspace)), forward,
                       backward};

}  // namespace anymask::cpu::ANYMASK_ISA
