# The target fakequant::paddle: our library, and the Paddle that Python_EXECUTABLE would import.
# Our plugin uses this file, and so does find_package(fakequant COMPONENTS paddle).

execute_process(
  COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/find_paddle.py"
  OUTPUT_VARIABLE paddle_facts
  RESULT_VARIABLE paddle_status
  ERROR_VARIABLE paddle_error)
if(NOT paddle_status EQUAL 0)
  return()
endif()
list(POP_FRONT paddle_facts paddle_root paddle_version paddle_commit paddle_platform)
message(STATUS "Paddle ${paddle_version} (${paddle_platform}): ${paddle_root}")

add_library(fakequant::paddle INTERFACE IMPORTED GLOBAL)
target_include_directories(fakequant::paddle INTERFACE
  "${paddle_root}/include" "${paddle_root}/include/third_party")
target_compile_definitions(fakequant::paddle INTERFACE
  _GLIBCXX_USE_CXX11_ABI=1 PADDLE_WITH_CUSTOM_KERNEL PADDLE_NO_PYTHON)
# By name, since pip deletes the Paddle that it built against, and whoever loads an operator has
# loaded Paddle first. libpaddle.so needs Python, so only what calls it depends on it. It also
# exports parts of the C++ library, which therefore comes before it.
target_link_directories(fakequant::paddle INTERFACE "${paddle_root}/base" "${paddle_root}/libs")
target_link_libraries(fakequant::paddle INTERFACE fakequant::fakequant -lphi_core -lcommon -lstdc++
  -Wl,--push-state,--as-needed,-lpaddle,--pop-state)

function(fakequant_use_paddle_cuda target scope)
  target_compile_definitions(${target} ${scope} PADDLE_WITH_CUDA)
  target_include_directories(${target} SYSTEM ${scope} "${FAKEQUANT_CUDNN_INCLUDE_DIR}")
  foreach(folder IN LISTS CUDAToolkit_INCLUDE_DIRS)
    target_include_directories(${target} SYSTEM ${scope} "${folder}")
    # Paddle includes Thrust, which CUDA 13 moved here.
    if(EXISTS "${folder}/cccl")
      target_include_directories(${target} SYSTEM ${scope} "${folder}/cccl")
    endif()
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
  fakequant_use_paddle_cuda(fakequant::paddle INTERFACE)
elseif(paddle_platform STREQUAL "hip")
  find_path(FAKEQUANT_HIP_INCLUDE_DIR hip/hip_runtime.h
    HINTS ENV ROCM_PATH /opt/rocm PATH_SUFFIXES include REQUIRED)
  target_include_directories(fakequant::paddle INTERFACE "${FAKEQUANT_HIP_INCLUDE_DIR}")
  target_compile_definitions(fakequant::paddle INTERFACE PADDLE_WITH_HIP __HIP_PLATFORM_AMD__)
endif()
