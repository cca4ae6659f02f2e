execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_STRIP_TRAILING_WHITESPACE OUTPUT_VARIABLE nanobind_found)
set(nanobind_DIR ${nanobind_found} CACHE PATH "" FORCE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_core NB_DOMAIN fakequant NB_SUPPRESS_WARNINGS NOMINSIZE
                    borrowed.cc calibration.cc given_scales.cc integer_layers.cc measure.cc module.cc
                    operators.cc optimize.cc)
target_link_libraries(_core PRIVATE fakequant fakequant_options)
set_target_properties(_core PROPERTIES INSTALL_RPATH $ORIGIN)
install(TARGETS _core LIBRARY DESTINATION fakequant)
