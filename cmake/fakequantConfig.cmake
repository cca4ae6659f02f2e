# What find_package(fakequant) reads. It gives fakequant::fakequant and, with the component
# `paddle`, fakequant::paddle for operators that include <fakequant/paddle.h>.

include(${CMAKE_CURRENT_LIST_DIR}/fakequantTargets.cmake)

foreach(component IN LISTS fakequant_FIND_COMPONENTS)
  set(paddle_error "The only component is paddle.")
  if(component STREQUAL "paddle" AND NOT TARGET fakequant::paddle)
    include(CMakeFindDependencyMacro)
    find_dependency(Python COMPONENTS Interpreter)
    include(${CMAKE_CURRENT_LIST_DIR}/Paddle.cmake)
  endif()
  if(TARGET fakequant::${component})
    set(fakequant_${component}_FOUND TRUE)
  elseif(fakequant_FIND_REQUIRED_${component})
    set(fakequant_FOUND FALSE)
    set(fakequant_NOT_FOUND_MESSAGE "${component} is missing. ${paddle_error}")
  endif()
endforeach()
