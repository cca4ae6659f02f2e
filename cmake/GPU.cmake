# Adds each GPU platform to the library: its backend, or the stand-in that says how to get it.
# FAKEQUANT_GPU_BUILT lists the platforms that got their backend.
#
# The same bits as on the CPU need no contraction, IEEE division and subnormals kept.

set(FAKEQUANT_GPU_BUILT "")
set(gpu_sources ${PROJECT_SOURCE_DIR}/funcs/gpu/backend.cu
                ${PROJECT_SOURCE_DIR}/funcs/gpu/percentile.cu)

function(fakequant_add_absent platform reason)
  string(TOLOWER absent_${platform} name)
  add_library(fakequant_${name} OBJECT funcs/gpu/absent.cc)
  target_link_libraries(fakequant_${name} PRIVATE fakequant_options)
  target_compile_definitions(fakequant_${name} PRIVATE FAKEQUANT_BACKEND=${name}
                                                       FAKEQUANT_PLATFORM=${platform})
  target_compile_options(fakequant_${name} PRIVATE -O1)
  target_sources(fakequant PRIVATE $<TARGET_OBJECTS:fakequant_${name}>)
  message(STATUS "fakequant: the ${platform} backend is left out (${reason})")
endfunction()

function(fakequant_add_cuda)
  add_library(fakequant_cuda OBJECT ${gpu_sources})
  target_link_libraries(fakequant_cuda PRIVATE fakequant_options)
  target_compile_definitions(fakequant_cuda PRIVATE FAKEQUANT_BACKEND=cuda FAKEQUANT_PLATFORM=CUDA)
  target_compile_options(fakequant_cuda PRIVATE --fmad=false --prec-div=true --ftz=false
    --threads=0 -Xcompiler=-ffp-contract=off,-Wall,-Wextra,-Wno-unknown-pragmas
    $<$<BOOL:${FAKEQUANT_WERROR}>:--Werror=all-warnings>)
  # clang-tidy cannot read nvcc's command, so it gets this source from the emulator's build.
  set_target_properties(fakequant_cuda PROPERTIES CUDA_STANDARD 17 CUDA_VISIBILITY_PRESET hidden
                                                  EXPORT_COMPILE_COMMANDS OFF)
  target_sources(fakequant PRIVATE $<TARGET_OBJECTS:fakequant_cuda>)
  # The library was declared before the language, and CMake 3.31 asks it for this.
  set_target_properties(fakequant PROPERTIES CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
  # The static runtime opens the driver on first use, so the library loads where there is none.
  target_link_libraries(fakequant PRIVATE $<BUILD_INTERFACE:CUDA::cudart_static>)
  message(STATUS "fakequant: the CUDA backend is built for ${CMAKE_CUDA_ARCHITECTURES}")
endfunction()

# A process must have one HIP runtime, or the streams of one mean nothing to the other. PyTorch's
# wheels bring their own, as "libamdhip64.so", so a Python package asks for that same name and looks
# there first. The name comes from an empty library, since the real one would add its version.
function(fakequant_link_hip_runtime target)
  if(NOT SKBUILD)
    target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:${FAKEQUANT_HIP_RUNTIME}>)
    return()
  endif()
  set(folder ${PROJECT_BINARY_DIR}/hip_name)
  file(CONFIGURE OUTPUT ${folder}/empty.cc CONTENT "")
  add_library(fakequant_hip_name SHARED ${folder}/empty.cc)
  set_target_properties(fakequant_hip_name PROPERTIES OUTPUT_NAME amdhip64
    LIBRARY_OUTPUT_DIRECTORY ${folder} EXPORT_COMPILE_COMMANDS OFF)
  add_dependencies(${target} fakequant_hip_name)
  # As an option, so that CMake does not put the empty library on the run path.
  target_link_options(${target} PRIVATE
    "LINKER:--push-state,--no-as-needed,$<TARGET_FILE:fakequant_hip_name>,--pop-state")
  cmake_path(GET FAKEQUANT_HIP_RUNTIME PARENT_PATH rocm)
  list(REMOVE_ITEM rocm ${CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES})
  set_property(TARGET ${target} APPEND PROPERTY BUILD_RPATH ${rocm})
  set_property(TARGET ${target} APPEND PROPERTY INSTALL_RPATH "$ORIGIN/../torch/lib" ${rocm})
endfunction()

# CMake's own HIP language does not work with Debian's packages.
function(fakequant_add_hip)
  find_program(FAKEQUANT_HIPCC hipcc PATHS /opt/rocm/bin)
  find_library(FAKEQUANT_HIP_RUNTIME amdhip64 PATHS /opt/rocm/lib)
  find_path(FAKEQUANT_ROCPRIM rocprim/rocprim.hpp PATHS /opt/rocm/include)
  if(NOT FAKEQUANT_HIPCC OR NOT FAKEQUANT_HIP_RUNTIME OR NOT FAKEQUANT_ROCPRIM)
    message(FATAL_ERROR "FAKEQUANT_HIP is ON, but hipcc, libamdhip64 or rocPRIM was not found. "
                        "Debian's packages are hipcc, libamdhip64-dev, rocm-device-libs and "
                        "librocprim-dev.")
  endif()
  if(NOT FAKEQUANT_HIP_ARCHITECTURES)
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/empty.hip CONTENT "")
    execute_process(COMMAND ${FAKEQUANT_HIPCC} --offload-arch=gfx942 -c empty.hip -o empty.o
      WORKING_DIRECTORY ${PROJECT_BINARY_DIR} RESULT_VARIABLE lacks_gfx942 OUTPUT_QUIET ERROR_QUIET)
    set(known gfx90a gfx1030)
    if(NOT lacks_gfx942)
      list(APPEND known gfx942)
    endif()
    set(FAKEQUANT_HIP_ARCHITECTURES "${known}" CACHE STRING "The AMD GPUs to compile for" FORCE)
  endif()
  list(TRANSFORM FAKEQUANT_HIP_ARCHITECTURES PREPEND --offload-arch= OUTPUT_VARIABLE architectures)
  foreach(source ${gpu_sources})
    cmake_path(GET source STEM name)
    set(object ${PROJECT_BINARY_DIR}/fakequant_hip_${name}.o)
    add_custom_command(
      OUTPUT ${object}
      COMMAND ${FAKEQUANT_HIPCC} -std=c++17 -O3 -fPIC -fvisibility=hidden ${architectures}
              -ffp-contract=off -fhip-fp32-correctly-rounded-divide-sqrt
              -fno-gpu-flush-denormals-to-zero -Wall -Wextra $<$<BOOL:${FAKEQUANT_WERROR}>:-Werror>
              -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include -DFAKEQUANT_USE_HIP
              -idirafter ${FAKEQUANT_ROCPRIM} -DFAKEQUANT_BACKEND=hip -DFAKEQUANT_PLATFORM=HIP
              -MD -MF ${object}.d -c ${source} -o ${object}
      DEPENDS ${source}
      DEPFILE ${object}.d
      COMMENT "Building HIP object fakequant_hip_${name}.o"
      COMMAND_EXPAND_LISTS VERBATIM)
    target_sources(fakequant PRIVATE ${object})
  endforeach()
  fakequant_link_hip_runtime(fakequant)
  message(STATUS "fakequant: the HIP backend is built for ${FAKEQUANT_HIP_ARCHITECTURES}")
endfunction()

string(TOUPPER "${FAKEQUANT_CUDA}" cuda_choice)
if(cuda_choice)
  include(CheckLanguage)
  # A search that failed is tried again, since nvcc may have been installed since.
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)
  endif()
  check_language(CUDA)
endif()
if(NOT cuda_choice)
  fakequant_add_absent(CUDA "FAKEQUANT_CUDA is OFF")
elseif(CMAKE_CUDA_COMPILER)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    # Code runs on every later GPU of its major version, and the driver compiles sm_90's PTX for
    # any other that is newer.
    set(known 75-real 80-real 90)
    execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --list-gpu-code OUTPUT_VARIABLE codes)
    foreach(blackwell 100 120)
      if(codes MATCHES "sm_${blackwell}")
        list(APPEND known ${blackwell}-real)
      endif()
    endforeach()
    set(CMAKE_CUDA_ARCHITECTURES "${known}" CACHE STRING "The NVIDIA GPUs to compile for")
  endif()
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
  find_package(CUDAToolkit REQUIRED)
  fakequant_add_cuda()
  list(APPEND FAKEQUANT_GPU_BUILT CUDA)
elseif(cuda_choice STREQUAL "AUTO")
  fakequant_add_absent(CUDA "no working nvcc was found")
else()
  message(FATAL_ERROR "FAKEQUANT_CUDA is ON, but no working nvcc was found. Put it on PATH, or set "
                      "CUDACXX to it.")
endif()

if(FAKEQUANT_HIP)
  fakequant_add_hip()
  list(APPEND FAKEQUANT_GPU_BUILT HIP)
else()
  fakequant_add_absent(HIP "FAKEQUANT_HIP is OFF")
endif()
