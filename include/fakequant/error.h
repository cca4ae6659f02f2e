#pragma once

#include <stdexcept>

#include "fakequant/export.h"

namespace fakequant {

// Each of these is thrown before any output or state is written.

// An argument's value or shape is not allowed.
class FAKEQUANT_API InvalidArgument : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// An argument's dtype is not allowed.
class FAKEQUANT_API InvalidType : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// The backend was left out of this build, or its driver refused a call.
class FAKEQUANT_API DeviceError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace fakequant
