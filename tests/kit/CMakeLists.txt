# The inline code as users build it: with their flags, which allow contraction, and not with ours.

add_library(fakequant_as_user INTERFACE)
target_include_directories(fakequant_as_user INTERFACE ${PROJECT_SOURCE_DIR})
target_link_libraries(fakequant_as_user INTERFACE fakequant)
set(warnings -Wall -Wextra $<$<BOOL:${FAKEQUANT_WERROR}>:-Werror>)
target_compile_options(fakequant_as_user INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${warnings}>")

add_executable(fakequant_kit_tests inline_test.cc)
target_link_libraries(fakequant_kit_tests PRIVATE fakequant_as_user fakequant_eigen
                                                  GTest::gtest_main)
target_compile_options(fakequant_kit_tests PRIVATE -O0 -ffp-contract=off)
add_test(NAME kit COMMAND fakequant_kit_tests --gtest_brief=1)

function(fakequant_add_user flags)
  add_library(fakequant_user_${flags} OBJECT user_code.cc)
  target_link_libraries(fakequant_user_${flags} PRIVATE fakequant_as_user fakequant_eigen)
  target_compile_definitions(fakequant_user_${flags} PRIVATE FLAGS=k${flags})
  target_compile_options(fakequant_user_${flags} PRIVATE -ffp-contract=fast ${ARGN})
  target_link_libraries(fakequant_kit_tests PRIVATE fakequant_user_${flags})
endfunction()
fakequant_add_user(Default -O2)
fakequant_add_user(Native -O3 -march=native)
fakequant_add_user(FastMath -O3 -ffast-math)
set_target_properties(fakequant_user_Native fakequant_user_FastMath PROPERTIES
                      EXPORT_COMPILE_COMMANDS OFF)

if(TARGET fakequant::paddle)
  add_executable(fakequant_paddle_header_test paddle_header_test.cc)
  target_link_libraries(fakequant_paddle_header_test PRIVATE fakequant::paddle fakequant_options
                                                             fakequant_eigen GTest::gtest_main)
  target_compile_options(fakequant_paddle_header_test PRIVATE -O0)
  add_test(NAME kit_paddle COMMAND fakequant_paddle_header_test --gtest_brief=1)
endif()

# With no GPU to run on, the assembly shows that no product can be fused into the rounding.
function(fakequant_check_assembly name expected forbidden)
  add_test(NAME kit_${name}_assembly COMMAND ${ARGN} -std=c++17 -O3 -I${PROJECT_SOURCE_DIR}/include
           ${CMAKE_CURRENT_SOURCE_DIR}/user_kernel.cu)
  set_tests_properties(kit_${name}_assembly PROPERTIES PASS_REGULAR_EXPRESSION "${expected}"
                                                       FAIL_REGULAR_EXPRESSION "${forbidden}")
endfunction()

if(CUDA IN_LIST FAKEQUANT_GPU_BUILT)
  fakequant_check_assembly(cuda "mul.rn.f32" "fma\\.|mul\\.f(32|64)|error"
                           ${CMAKE_CUDA_COMPILER} --ptx -o /dev/stdout)
  add_executable(fakequant_kit_cuda_test device_test.cu)
  target_link_libraries(fakequant_kit_cuda_test PRIVATE fakequant_as_user GTest::gtest_main
                                                        CUDA::cudart_static)
  # The newest architecture alone, which saves a compilation.
  list(GET CMAKE_CUDA_ARCHITECTURES -1 architecture)
  set_target_properties(fakequant_kit_cuda_test PROPERTIES CUDA_ARCHITECTURES ${architecture}
                                                           EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME kit_cuda COMMAND fakequant_kit_cuda_test)
  set_tests_properties(kit_cuda PROPERTIES SKIP_REGULAR_EXPRESSION "SKIPPED")
endif()

if(HIP IN_LIST FAKEQUANT_GPU_BUILT)
  list(GET FAKEQUANT_HIP_ARCHITECTURES 0 architecture)
  fakequant_check_assembly(hip "v_mul_f32" "v_(pk_)?(fma|fmac|mad|mac)[a-z_]*_f(32|64)|error:"
                           ${FAKEQUANT_HIPCC} --offload-arch=${architecture} --cuda-device-only -S -o -)
endif()
