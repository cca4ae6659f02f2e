#pragma once

// The version of these headers. The library's name ends in the first two numbers.
#define FAKEQUANT_VERSION_MAJOR 0
#define FAKEQUANT_VERSION_MINOR 1
#define FAKEQUANT_VERSION_PATCH 0

// For comparisons: 1.2.3 is 10203.
#define FAKEQUANT_VERSION \
  (FAKEQUANT_VERSION_MAJOR * 10000 + FAKEQUANT_VERSION_MINOR * 100 + FAKEQUANT_VERSION_PATCH)
