# The Paddle plugin, built against the Paddle that Python_EXECUTABLE would import.

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/find_paddle.py"
  OUTPUT_VARIABLE paddle_facts
  RESULT_VARIABLE paddle_status
  ERROR_VARIABLE paddle_error)
if(NOT paddle_status EQUAL 0)
  message(FATAL_ERROR "${paddle_error}Or leave the plugin out with -DFAKEQUANT_PADDLE=OFF.")
endif()
list(POP_FRONT paddle_facts paddle_root paddle_version paddle_commit paddle_platform)
message(STATUS "Paddle ${paddle_version} (${paddle_platform}): ${paddle_root}")

add_library(fakequant_paddle_headers INTERFACE)
target_include_directories(fakequant_paddle_headers SYSTEM INTERFACE
  "${paddle_root}/include" "${paddle_root}/include/third_party")
target_compile_definitions(fakequant_paddle_headers INTERFACE
  _GLIBCXX_USE_CXX11_ABI=1 PADDLE_WITH_CUSTOM_KERNEL PADDLE_NO_PYTHON)
target_link_libraries(fakequant_paddle_headers INTERFACE fakequant fakequant_options Python::Module)

# Only these include Paddle.
set(paddle_sources accelerate.cc device.cc eager.cc execute.cc identity_gradient.cc register.cc)

add_library(fakequant_paddle MODULE
  ${paddle_sources} general_operators.cc output_kind.cc named_operators.cc options.cc)
target_link_libraries(fakequant_paddle PRIVATE fakequant_paddle_headers)
# Linked by name and with no run path, since pip deletes the Paddle that it built against.
# Python imports Paddle first, so these are already loaded when the plugin is.
target_link_options(fakequant_paddle PRIVATE "-L${paddle_root}/base" "-L${paddle_root}/libs")
target_link_libraries(fakequant_paddle PRIVATE paddle phi_core common)
set_target_properties(fakequant_paddle PROPERTIES
  INSTALL_RPATH "$ORIGIN/.."
  INSTALL_RPATH_USE_LINK_PATH OFF)

function(fakequant_use_paddle_cuda target)
  target_compile_definitions(${target} PRIVATE PADDLE_WITH_CUDA)
  target_include_directories(${target} SYSTEM PRIVATE "${FAKEQUANT_CUDNN_INCLUDE_DIR}")
  foreach(folder IN LISTS CUDAToolkit_INCLUDE_DIRS)
    # Paddle includes Thrust, which CUDA 13 moved to cccl/.
    target_include_directories(${target} SYSTEM PRIVATE "${folder}" "${folder}/cccl")
  endforeach()
endfunction()

# Paddle's headers include cuDNN's, which is no part of the toolkit. A GPU Paddle has its wheel.
macro(fakequant_find_cudnn)
  find_path(FAKEQUANT_CUDNN_INCLUDE_DIR cudnn.h
    HINTS ENV CUDNN_ROOT "${paddle_root}/../nvidia/cudnn" ${CUDAToolkit_INCLUDE_DIRS}
    PATH_SUFFIXES include DOC "The folder of cudnn.h" ${ARGN})
endmacro()

if(paddle_platform STREQUAL "cuda")
  find_package(CUDAToolkit REQUIRED)
  fakequant_find_cudnn(REQUIRED)
  fakequant_use_paddle_cuda(fakequant_paddle)
elseif(paddle_platform STREQUAL "hip")
  find_path(FAKEQUANT_HIP_INCLUDE_DIR hip/hip_runtime.h
    HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES include REQUIRED)
  target_include_directories(fakequant_paddle SYSTEM PRIVATE "${FAKEQUANT_HIP_INCLUDE_DIR}")
  target_compile_definitions(fakequant_paddle PRIVATE PADDLE_WITH_HIP __HIP_PLATFORM_AMD__)
else()
  # Keeps the GPU path compiling where only the CPU wheel is installed.
  find_package(CUDAToolkit QUIET)
  fakequant_find_cudnn()
  if(CUDAToolkit_FOUND AND FAKEQUANT_CUDNN_INCLUDE_DIR)
    add_library(fakequant_paddle_gpu_check OBJECT EXCLUDE_FROM_ALL ${paddle_sources})
    target_link_libraries(fakequant_paddle_gpu_check PRIVATE fakequant_paddle_headers)
    fakequant_use_paddle_cuda(fakequant_paddle_gpu_check)
  endif()
endif()

# Paddle has no stable ABI, so Python compares this with the running Paddle before it loads us.
set(stamp "${CMAKE_CURRENT_BINARY_DIR}/built_for.txt")
file(CONFIGURE OUTPUT "${stamp}" CONTENT "${paddle_version} ${paddle_platform} ${paddle_commit}\n")

install(TARGETS fakequant_paddle LIBRARY DESTINATION fakequant/paddle)
install(FILES "${stamp}" DESTINATION fakequant/paddle)
