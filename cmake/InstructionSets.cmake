# Compiles the CPU's inner loops once for each instruction set, into FAKEQUANT_ISA_OBJECTS.

function(fakequant_add_isa name)
  add_library(fakequant_${name} OBJECT funcs/cpu/isa.cc funcs/cpu/count_isa.cc
                                       funcs/cpu/optimize_isa.cc)
  target_link_libraries(fakequant_${name} PRIVATE fakequant_options fakequant_eigen)
  # Each copy, Eigen included, has its own namespace, or the linker would merge them.
  target_compile_definitions(fakequant_${name} PRIVATE FAKEQUANT_BACKEND=${name}
                                                       Eigen=Eigen_${name})
  # GCC warns that __m512 loses its may_alias as a template argument, and of its own intrinsics'
  # undefined lanes.
  target_compile_options(fakequant_${name} PRIVATE ${ARGN} -Wno-ignored-attributes
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  set(FAKEQUANT_ISA_OBJECTS ${FAKEQUANT_ISA_OBJECTS} $<TARGET_OBJECTS:fakequant_${name}>
      PARENT_SCOPE)
endfunction()

fakequant_add_isa(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64)$")
  set(avx2_flags -mavx2 -mfma -mf16c -mtune=skylake)
  fakequant_add_isa(avx2 ${avx2_flags})
  fakequant_add_isa(avx512 ${avx2_flags} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
endif()
