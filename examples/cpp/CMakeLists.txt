# A project of its own, which uses an installed fakequant:
#
#   cmake -S examples/cpp -B build/example -DCMAKE_PREFIX_PATH=/your/prefix
#   cmake --build build/example && build/example/compare_schemes int8 mxfp4 int4:block=32

cmake_minimum_required(VERSION 3.22)
project(compare_schemes LANGUAGES CXX)

find_package(fakequant 0.1 REQUIRED)

add_executable(compare_schemes compare_schemes.cc)
target_link_libraries(compare_schemes PRIVATE fakequant::fakequant)
