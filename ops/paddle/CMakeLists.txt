# The Paddle plugin.

include(Paddle.cmake)
if(NOT TARGET fakequant::paddle)
  message(FATAL_ERROR "${paddle_error}Or leave the plugin out with -DFAKEQUANT_PADDLE=OFF.")
endif()

# Only these include Paddle.
set(operator_sources device.cc execute.cc register.cc)
set(python_sources accelerate.cc eager.cc)

add_library(fakequant_operators OBJECT
  ${operator_sources} general_operators.cc named_operators.cc options.cc output_kind.cc)
target_link_libraries(fakequant_operators PUBLIC fakequant::paddle fakequant_options)

# The operators alone, for a process without Python, and the plugin that Python loads.
add_library(fakequant_paddle_ops MODULE)
target_link_libraries(fakequant_paddle_ops PRIVATE fakequant_operators)
add_library(fakequant_paddle MODULE ${python_sources})
target_link_libraries(fakequant_paddle PRIVATE fakequant_operators Python::Module)
set_target_properties(fakequant_paddle fakequant_paddle_ops PROPERTIES
  INSTALL_RPATH "$ORIGIN/.."
  INSTALL_RPATH_USE_LINK_PATH OFF)

if(paddle_platform STREQUAL "cpu")
  # Keeps the GPU path compiling where only the CPU wheel is installed.
  find_package(CUDAToolkit QUIET)
  fakequant_find_cudnn()
  if(CUDAToolkit_FOUND AND FAKEQUANT_CUDNN_INCLUDE_DIR)
    add_library(fakequant_paddle_gpu_check OBJECT EXCLUDE_FROM_ALL
                ${operator_sources} ${python_sources})
    target_link_libraries(fakequant_paddle_gpu_check PRIVATE fakequant::paddle fakequant_options
                                                             Python::Module)
    target_compile_options(fakequant_paddle_gpu_check PRIVATE -O0)
    fakequant_use_paddle_cuda(fakequant_paddle_gpu_check PRIVATE)
  endif()
endif()

# Paddle has no stable ABI, so Python compares this with the running Paddle before it loads us.
set(stamp "${CMAKE_CURRENT_BINARY_DIR}/built_for.txt")
file(CONFIGURE OUTPUT "${stamp}" CONTENT "${paddle_version} ${paddle_platform} ${paddle_commit}\n")

install(TARGETS fakequant_paddle fakequant_paddle_ops LIBRARY DESTINATION fakequant/paddle)
install(FILES "${stamp}" DESTINATION fakequant/paddle)
