# One suite, compiled once and linked into two executables: fakequant_tests for the CPU and real
# GPUs, and fakequant_emulated_tests, under AddressSanitizer, for the emulator.

option(FAKEQUANT_EMULATOR "Run the GPU kernels' tests on the CPU, if Boost.Context is found" ON)
option(FAKEQUANT_REQUIRE_ALL "Fail if nvcc, hipcc, Boost.Context or qemu is missing" OFF)
set(FAKEQUANT_GTEST_SOURCE "" CACHE PATH "GoogleTest's sources, to use in place of the system's")

function(fakequant_leave_out what reason)
  if(FAKEQUANT_REQUIRE_ALL)
    message(FATAL_ERROR "FAKEQUANT_REQUIRE_ALL needs ${what}, but ${reason}.")
  endif()
  message(STATUS "fakequant: the tests leave out ${what} (${reason})")
endfunction()

if(FAKEQUANT_GTEST_SOURCE)
  add_library(fakequant_gtest STATIC ${FAKEQUANT_GTEST_SOURCE}/src/gtest-all.cc)
  target_include_directories(fakequant_gtest SYSTEM PUBLIC ${FAKEQUANT_GTEST_SOURCE}/include
                                                    PRIVATE ${FAKEQUANT_GTEST_SOURCE})
  target_link_libraries(fakequant_gtest PUBLIC Threads::Threads)
  add_library(GTest::gtest ALIAS fakequant_gtest)
  add_library(fakequant_gtest_main STATIC ${FAKEQUANT_GTEST_SOURCE}/src/gtest_main.cc)
  target_link_libraries(fakequant_gtest_main PUBLIC fakequant_gtest)
  add_library(GTest::gtest_main ALIAS fakequant_gtest_main)
else()
  find_package(GTest QUIET)
  if(NOT GTest_FOUND)
    include(FetchContent)
    set(BUILD_GMOCK OFF CACHE BOOL "")
    set(INSTALL_GTEST OFF CACHE BOOL "")
    FetchContent_Declare(googletest GIT_REPOSITORY https://github.com/google/googletest
                         GIT_TAG release-1.12.1)
    FetchContent_MakeAvailable(googletest)
  endif()
endif()

# The tests' own bodies need no speed, and compile several times sooner without it.
file(GLOB suite_sources CONFIGURE_DEPENDS *_test.cc)
set_source_files_properties(${suite_sources} PROPERTIES COMPILE_OPTIONS -O0)
add_library(fakequant_suite OBJECT ${suite_sources} support/cpu_device.cc support/reference.cc
            support/reference_schemes.cc support/suite.cc support/tensor.cc)
target_link_libraries(fakequant_suite PUBLIC fakequant_options GTest::gtest)
target_compile_options(fakequant_suite PRIVATE -O1)

add_executable(fakequant_tests)
target_link_libraries(fakequant_tests PRIVATE fakequant_suite fakequant)
foreach(platform CUDA HIP)
  if(NOT platform IN_LIST FAKEQUANT_GPU_BUILT)
    fakequant_leave_out("the ${platform} context" "its backend is not built")
    continue()
  endif()
  string(TOLOWER ${platform} name)
  add_library(fakequant_${name}_device OBJECT support/gpu_device.cc)
  target_compile_definitions(fakequant_${name}_device PRIVATE FAKEQUANT_BACKEND=${name}
                                                              FAKEQUANT_PLATFORM=${platform})
  target_compile_options(fakequant_${name}_device PRIVATE -O0)
  target_link_libraries(fakequant_${name}_device PRIVATE fakequant_options)
  target_link_libraries(fakequant_tests PRIVATE fakequant_${name}_device)
endforeach()
if(TARGET fakequant_cuda_device)
  target_link_libraries(fakequant_cuda_device PUBLIC CUDA::cudart_static)
endif()
if(TARGET fakequant_hip_device)
  find_path(FAKEQUANT_HIP_INCLUDE hip/hip_runtime_api.h PATHS /opt/rocm/include REQUIRED)
  target_include_directories(fakequant_hip_device SYSTEM PRIVATE ${FAKEQUANT_HIP_INCLUDE})
  target_compile_definitions(fakequant_hip_device PRIVATE FAKEQUANT_USE_HIP __HIP_PLATFORM_AMD__)
  target_link_libraries(fakequant_hip_device PUBLIC ${FAKEQUANT_HIP_RUNTIME})
endif()

if(FAKEQUANT_SANITIZE)
  # In parts, for ctest to run side by side.
  set(suite fakequant_tests --sanitized --gtest_brief=1)
  foreach(isa baseline avx2 avx512)
    add_test(NAME sanitized_${isa} COMMAND ${suite} --gtest_filter=Functors/${isa}.*)
  endforeach()
  add_test(NAME sanitized_host COMMAND ${suite} --gtest_filter=-Functors/*)
  # By default ThreadSanitizer ends a forked child that starts threads.
  set_tests_properties(sanitized_host PROPERTIES ENVIRONMENT TSAN_OPTIONS=die_after_fork=0)
  return()
endif()

add_test(NAME cpu COMMAND fakequant_tests --gtest_brief=1
                          --gtest_filter=-Functors/cuda.*:Functors/hip.*)
foreach(name cuda hip)
  add_test(NAME ${name} COMMAND fakequant_tests --gtest_filter=Functors/${name}.*)
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "PASSED  . 0 tests.\n.  SKIPPED")
endforeach()

# Shows that no instruction of a later processor has reached the baseline's code.
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  find_program(FAKEQUANT_QEMU qemu-x86_64)
  if(FAKEQUANT_QEMU)
    add_test(NAME nehalem COMMAND ${FAKEQUANT_QEMU} -cpu Nehalem $<TARGET_FILE:fakequant_tests>
             --gtest_brief=1 --gtest_filter=-*Slow*:Functors/cuda.*:Functors/hip.*)
  else()
    fakequant_leave_out("an old processor" "qemu-x86_64 was not found")
  endif()
endif()

# A separate project builds against what `cmake --install` gives. pytest does so with pip's.
if(NOT SKBUILD AND NOT CMAKE_CROSSCOMPILING)
  set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)
  add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
  add_test(NAME example COMMAND ${CMAKE_CTEST_COMMAND}
           --build-and-test ${PROJECT_SOURCE_DIR}/examples/cpp example
           --build-generator ${CMAKE_GENERATOR} --build-options -DCMAKE_PREFIX_PATH=${prefix}
           --test-command compare_schemes int8)
  set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
  # Steps of about 4.3 / 127 deviations, with noise of a twelfth of their square, give 40 dB.
  set_tests_properties(example PROPERTIES FIXTURES_REQUIRED installed
                                          PASS_REGULAR_EXPRESSION "int8: (39|40)\\.. dB")
endif()

if(NOT CMAKE_CROSSCOMPILING AND NOT CMAKE_BUILD_TYPE STREQUAL "Debug")
  add_subdirectory(../kit kit)
endif()

if(NOT FAKEQUANT_EMULATOR)
  fakequant_leave_out("the GPU emulator" "FAKEQUANT_EMULATOR is OFF")
  return()
endif()
find_package(Boost CONFIG QUIET COMPONENTS context)
if(NOT Boost_FOUND)
  fakequant_leave_out("the GPU emulator" "Boost.Context was not found")
  return()
endif()
add_subdirectory(../emulator emulator)
