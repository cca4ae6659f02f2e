# The GPU backend's own source, compiled for the CPU once as CUDA and once as HIP. The emulator
# stands in for the vendors' headers, so that source knows nothing of it.

set(vendor_headers ${CMAKE_CURRENT_BINARY_DIR}/include)
function(fakequant_stand_in ours)
  foreach(theirs ${ARGN})
    file(CONFIGURE OUTPUT ${vendor_headers}/${theirs} CONTENT "#include \"tests/emulator/${ours}\"\n")
  endforeach()
endfunction()
fakequant_stand_in(runtime.h cuda_runtime.h cuda_runtime_api.h hip/hip_runtime.h
                   hip/hip_runtime_api.h)
fakequant_stand_in(language.h cuda_fp16.h cuda_bf16.h hip/hip_fp16.h)

# A misaligned vector faults on a GPU but not on this processor, hence the second sanitizer.
set(sanitizers -fsanitize=address,alignment -fno-sanitize-recover=all)
add_library(fakequant_emulator STATIC emulator.cc)
target_include_directories(fakequant_emulator PUBLIC ${vendor_headers})
target_link_libraries(fakequant_emulator PUBLIC fakequant_options fakequant_eigen
                                         PRIVATE Boost::context)
target_compile_options(fakequant_emulator PUBLIC ${sanitizers} -O1 -g1 -fno-strict-aliasing)
target_link_options(fakequant_emulator PUBLIC ${sanitizers})

set(backend ${PROJECT_SOURCE_DIR}/funcs/gpu/backend.cu)
set_source_files_properties(${backend} PROPERTIES LANGUAGE CXX)
foreach(width 32 64)
  add_library(fakequant_wave${width} OBJECT ${backend} ../cpp/support/gpu_device.cc)
  target_link_libraries(fakequant_wave${width} PRIVATE fakequant_emulator)
  target_compile_definitions(fakequant_wave${width} PRIVATE FAKEQUANT_BACKEND=wave${width}
                             FAKEQUANT_PLATFORM=emulator::Wave${width})
endforeach()
target_compile_definitions(fakequant_wave64 PRIVATE FAKEQUANT_USE_HIP)

# The percentile's Thrust code runs on Thrust's host backend. rocPRIM has none.
find_path(FAKEQUANT_THRUST thrust/sort.h HINTS ${CUDAToolkit_INCLUDE_DIRS}
          PATHS /usr/local/cuda/include PATH_SUFFIXES cccl)
target_compile_definitions(fakequant_wave64 PRIVATE FAKEQUANT_NO_SORT)
if(FAKEQUANT_THRUST)
  set(percentile ${PROJECT_SOURCE_DIR}/funcs/gpu/percentile.cu)
  # Thrust takes the stand-ins for CUDA's headers. The emulator has neither their 16-bit floats
  # nor their vector types, and the second definition is the guard of the header that needs those.
  set(thrust_definitions CCCL_DISABLE_FP16_SUPPORT _LIBCUDACXX___TUPLE_VECTOR_TYPES_H)
  set(user ${PROJECT_SOURCE_DIR}/tests/kit/device_test.cu)
  set_source_files_properties(${percentile} ${user} PROPERTIES LANGUAGE CXX
    COMPILE_OPTIONS "-O0;-isystem;${FAKEQUANT_THRUST}"
    COMPILE_DEFINITIONS "THRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP;${thrust_definitions}")
  target_sources(fakequant_wave32 PRIVATE ${percentile})
  add_executable(fakequant_kit_emulated_test ${user})
  target_link_libraries(fakequant_kit_emulated_test PRIVATE fakequant fakequant_emulator
                                                            GTest::gtest_main)
  add_test(NAME kit_emulated COMMAND fakequant_kit_emulated_test --gtest_brief=1)
else()
  fakequant_leave_out("the emulated percentile and user's kernels" "Thrust was not found")
  target_compile_definitions(fakequant_wave32 PRIVATE FAKEQUANT_NO_SORT)
endif()

add_executable(fakequant_emulated_tests emulator_test.cc schedule_test.cc
               $<TARGET_OBJECTS:fakequant_host> ${FAKEQUANT_ISA_OBJECTS})
target_link_libraries(fakequant_emulated_tests PRIVATE fakequant_suite fakequant_wave32
                      fakequant_wave64 fakequant_emulator)
add_test(NAME emulator COMMAND fakequant_emulated_tests --gtest_brief=1
                               --gtest_filter=Emulator*:GPUSchedule*)
foreach(width 32 64)
  add_test(NAME wave${width} COMMAND fakequant_emulated_tests --gtest_brief=1
                                     --gtest_filter=Functors/wave${width}.*)
endforeach()
