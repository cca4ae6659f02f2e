# Adds each GPU platform to the library: its backend, or the stand-in that says how to get it.

function(fakequant_add_absent platform)
  string(TOLOWER absent_${platform} name)
  add_library(fakequant_${name} OBJECT funcs/gpu/absent.cc)
  target_link_libraries(fakequant_${name} PRIVATE fakequant_options)
  target_compile_definitions(fakequant_${name} PRIVATE FAKEQUANT_BACKEND=${name}
                                                       FAKEQUANT_PLATFORM=${platform})
  target_compile_options(fakequant_${name} PRIVATE -O1)
  target_sources(fakequant PRIVATE $<TARGET_OBJECTS:fakequant_${name}>)
  message(STATUS "fakequant: the ${platform} backend is left out")
endfunction()

fakequant_add_absent(CUDA)
fakequant_add_absent(HIP)
