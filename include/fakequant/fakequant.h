#pragma once

#include "fakequant/calibration.h"
#include "fakequant/context.h"
#include "fakequant/error.h"
#include "fakequant/format.h"
#include "fakequant/functors.h"
#include "fakequant/packing.h"
#include "fakequant/paddle_functors.h"
#include "fakequant/percentile.h"
#include "fakequant/quant_tensor.h"
#include "fakequant/scheme.h"
#include "fakequant/tensor.h"
#include "fakequant/version.h"
