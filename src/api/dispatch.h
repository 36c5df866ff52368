#pragma once

#include "anymask/attention.h"
#include "anymask/backend.h"
#include "attention/backend.h"

namespace anymask::api {

/// The named back end, or the fastest that fits. Throws, with each one's reason, if there is none.
const Implementation& choose_backend(Backend wanted, const AttentionInputs& inputs);

}  // namespace anymask::api
