cmake_minimum_required(VERSION 3.22)
file(STRINGS include/fakequant/version.h version REGEX "^#define FAKEQUANT_VERSION_")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
project(fakequant VERSION ${version} LANGUAGES CXX)

if(SKBUILD)
  set(for_python ON)
  set(standalone OFF)
else()
  set(for_python OFF)
  set(standalone ${PROJECT_IS_TOP_LEVEL})
endif()
option(FAKEQUANT_PYTHON "Build the Python module" ${for_python})
option(FAKEQUANT_PADDLE "Build the Paddle plugin" ${for_python})
option(FAKEQUANT_TESTS "Build the GoogleTest suite" ${standalone})
option(FAKEQUANT_BENCHMARKS "Build the C++ benchmark" OFF)
option(FAKEQUANT_WERROR "Treat warnings as errors" OFF)
set(FAKEQUANT_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO if nvcc is found")
option(FAKEQUANT_HIP "Build the HIP backend, which needs libamdhip64 at run time" OFF)
set(FAKEQUANT_SANITIZE "" CACHE STRING "What to pass to -fsanitize, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
list(APPEND CMAKE_MODULE_PATH ${PROJECT_SOURCE_DIR}/cmake)

if(FAKEQUANT_SANITIZE)
  add_compile_options(-fsanitize=${FAKEQUANT_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${FAKEQUANT_SANITIZE})
endif()

if(FAKEQUANT_PYTHON OR FAKEQUANT_PADDLE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
include(Eigen)

# What all of our own code is compiled with. Contraction would fuse two roundings into one.
add_library(fakequant_options INTERFACE)
target_include_directories(fakequant_options INTERFACE ${PROJECT_SOURCE_DIR}
                                                       ${PROJECT_SOURCE_DIR}/include)
set(cxx_options -ffp-contract=off -fno-fast-math -Wall -Wextra
                $<$<BOOL:${FAKEQUANT_WERROR}>:-Werror>)
target_compile_options(fakequant_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")

# Everything but the GPU backends. Tests link these objects to reach the library's internals.
find_package(Threads REQUIRED)
file(GLOB host_sources CONFIGURE_DEPENDS core/*.cc funcs/plan/*.cc funcs/functors/*.cc
                                        funcs/calibration/*.cc)
add_library(fakequant_host OBJECT ${host_sources} funcs/cpu/backend.cc funcs/cpu/schedule.cc
                                  funcs/cpu/count.cc funcs/cpu/percentile.cc)
target_link_libraries(fakequant_host PUBLIC fakequant_options Threads::Threads)
include(InstructionSets)

# The baseline's objects come first, so that the linker prefers their copy of any inline function.
file(GLOB kernel_sources CONFIGURE_DEPENDS kernels/*.cc)
add_library(fakequant SHARED ${kernel_sources} $<TARGET_OBJECTS:fakequant_host>
                             ${FAKEQUANT_ISA_OBJECTS})
add_library(fakequant::fakequant ALIAS fakequant)
target_include_directories(fakequant PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# One file, with no chain of links, which a wheel cannot hold.
set_target_properties(fakequant PROPERTIES
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(fakequant PUBLIC cxx_std_17)
target_link_libraries(fakequant PRIVATE $<BUILD_INTERFACE:fakequant_options> Threads::Threads)
include(GPU)
include(Install)

if(FAKEQUANT_PYTHON)
  add_subdirectory(ops/python)
endif()
if(FAKEQUANT_PADDLE)
  add_subdirectory(ops/paddle)
endif()
if(FAKEQUANT_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()
if(FAKEQUANT_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()
