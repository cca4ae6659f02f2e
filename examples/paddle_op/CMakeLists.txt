# Configure with -Dfakequant_DIR="$(python -c 'import fakequant; print(fakequant.get_cmake_dir())')"
cmake_minimum_required(VERSION 3.22)
project(relu_quant LANGUAGES CXX)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Embed)
find_package(fakequant 0.1 REQUIRED COMPONENTS paddle)
find_package(GTest REQUIRED)

add_library(relu_quant SHARED relu_quant.cc)
target_link_libraries(relu_quant PUBLIC fakequant::paddle)

# Paddle's wheel needs Python's library, even in a program that never calls it.
add_executable(relu_quant_test relu_quant_test.cc)
target_link_libraries(relu_quant_test PRIVATE relu_quant GTest::gtest_main
                                              -Wl,--no-as-needed Python::Python)
