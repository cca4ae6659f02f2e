#include <gtest/gtest.h>
#include <paddle/fluid/platform/init_phi.h>
#include <paddle/phi/api/include/tensor_utils.h>

using paddle::Tensor;
std::vector<Tensor> ReluQuant(const Tensor&, const Tensor&, const std::string&);
std::vector<Tensor> ReluQuantGrad(const Tensor&, const Tensor&, const Tensor&, const std::string&);

TEST(ReluQuant, RoundsPositiveValuesAndPassesTheirGradient) {
  const paddle::InitPhi init;
  std::vector<float> x = {-1, 0.4F, 2.5F, 9}, range = {7}, y_grad = {1, 2, 3, 4};
  const auto lend = [](std::vector<float>& values) {
    return paddle::from_blob(values.data(), {int64_t(values.size())}, phi::DataType::FLOAT32,
                             phi::DataLayout::NCHW, phi::CPUPlace());
  };
  const auto read = [](const Tensor& t) {
    return std::vector(t.data<float>(), t.data<float>() + 4);
  };
  EXPECT_EQ(read(ReluQuant(lend(x), lend(range), "int4")[0]), std::vector<float>({0, 0, 2, 7}));
  EXPECT_EQ(read(ReluQuantGrad(lend(x), lend(range), lend(y_grad), "int4")[0]),
            std::vector<float>({0, 2, 3, 0}));
}
