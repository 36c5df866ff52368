// Fused attention under any mask. This header includes the whole API.
#pragma once

#include "anymask/attention.h"
#include "anymask/backend.h"
#include "anymask/context.h"
#include "anymask/error.h"
#include "anymask/explain.h"
#include "anymask/formats.h"
#include "anymask/inspect.h"
#include "anymask/mask.h"
#include "anymask/merge.h"
#include "anymask/plan.h"
#include "anymask/serving.h"
#include "anymask/tensor.h"
#include "anymask/token_drop.h"
