#pragma once

// Jobs that between them reach every flat kernel of a GPU, in each of its ways to share a tensor.

#include <string>
#include <vector>

#include "tests/cpp/support/suite.h"

namespace fakequant::testing {

struct UsualJob {
  // A scheme, alone or after "cast", "given", "in place" or "round_type 1".
  std::string text;
  Shape shape;
  // Of x from an aligned address.
  int shift = 0;
};

inline std::vector<UsualJob> UsualJobs() {
  std::vector<UsualJob> jobs;
  const auto add = [&](const std::vector<std::string>& heads, const std::string& groups,
                       const std::vector<Shape>& shapes, int shift = 0) {
    for (const Shape& shape : shapes) {
      for (const std::string& head : heads) jobs.push_back({head + groups, shape, shift});
    }
  };
  const std::string draws = "rounding=stochastic,";
  add({"cast int8:", "cast float8_e4m3fn:", "cast e5m0b15_none:", "cast int4:" + draws,
       "cast bfloat16:" + draws},
      "", {{1027}});
  const std::vector<std::string> channels = {"int8:",
                                             "float8_e4m3fn:",
                                             "int8:arithmetic=paddle,",
                                             "float8_e5m2:arithmetic=paddle,",
                                             "round_type 1 int8:",
                                             "given uint8:symmetric=false,"};
  add(channels, "axis=0", {{7, 259}});
  add(channels, "axis=1", {{45, 131}, {12, 10, 49}});
  add({"int8:arithmetic=reciprocal,", "float4_e2m1fn:arithmetic=reciprocal,", "int4:" + draws,
       "float8_e5m2:" + draws},
      "axis=0", {{5, 333}});
  const std::vector<std::string> few = {"int8:", "in place int8:", "given int8:"};
  add(few, "", {{70001}});
  add(few, "axis=0", {{9, 64}, {3, 2056}, {33, 2051}});
  add(few, "axis=1", {{3001, 3}, {3, 5, 515}});
  add({"int8:"}, "axis=0", {{200, 1365}});
  add({"int8:", "uint8:symmetric=false,"}, "axis=1", {{2051, 133}});
  add({"uint8:symmetric=false,"}, "", {{70001}});
  const std::vector<std::string> blocks = {"int4:block=32",
                                           "float8_e4m3fn:block=128,scale_format=bfloat16",
                                           "given int4:block=32",
                                           "mxint8",
                                           "mxfp4",
                                           "nvfp4",
                                           "mxfp4:" + draws,
                                           "nvfp4:" + draws};
  add(blocks, "", {{9, 272}, {7, 259}});
  add({"mxfp4", "in place nvfp4"}, "", {{5, 256}, {5, 37}}, 3);
  add({"nvfp4:second_level=power_of_two"}, "", {{9, 272}});
  add({"mxfp8"}, "", {{70, 3880}, {67, 4099}});
  return jobs;
}

inline Tensor RunUsual(Device& device, const UsualJob& job, DType dtype, const Values& values,
                       int shift) {
  const auto starts = [&](const char* word) { return job.text.rfind(word, 0) == 0; };
  const Scheme scheme = Scheme::Parse(job.text.substr(job.text.rfind(' ') + 1));
  const Randomness random = {77, nullptr, 8, 23};
  const Tensor x(device, dtype, job.shape, values, shift);
  Tensor out = starts("in place") ? x : Tensor(device, dtype, job.shape);
  const Shape groups = scheme.ScaleShape(job.shape);
  const auto filled = [&](double first) {
    Values each(ElementCount(groups));
    for (size_t i = 0; i < each.size(); ++i) each[i] = first * static_cast<double>(1 + i % 7);
    return Tensor(device, ScaleTypeOf(dtype), groups, each);
  };
  if (starts("cast")) {
    device.Cast(x, scheme.format, {scheme.rounding, true, random}, out);
  } else if (starts("round_type")) {
    device.AbsMaxFakeQuant(x, {{scheme.format, 1, {}}, scheme.axis, true}, out, filled(0));
  } else {
    ScaleTensors given;
    if (starts("given")) given.scale = filled(0x3p-9);
    if (starts("given") && !scheme.symmetric) given.zero_point = filled(30);
    device.FakeQuantize(x, scheme, given, random, out);
  }
  return out;
}

}  // namespace fakequant::testing
