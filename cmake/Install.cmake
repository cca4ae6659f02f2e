# The library, its headers and its CMake package: inside the Python package, or else under a prefix.

include(CMakePackageConfigHelpers)
if(SKBUILD)
  set(library_dir fakequant)
  set(include_dir fakequant/include)
  set(package_dir fakequant/cmake)
  # A wheel holds no links, so a linker script is what -lfakequant finds.
  set(name_link NAMELINK_SKIP)
  set(script ${PROJECT_BINARY_DIR}/linker_script)
  file(GENERATE OUTPUT ${script} CONTENT "INPUT($<TARGET_SONAME_FILE_NAME:fakequant>)\n")
else()
  include(GNUInstallDirs)
  set(library_dir ${CMAKE_INSTALL_LIBDIR})
  set(include_dir include)
  set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fakequant)
endif()

install(TARGETS fakequant EXPORT fakequantTargets LIBRARY DESTINATION ${library_dir} ${name_link}
        INCLUDES DESTINATION ${include_dir})
if(SKBUILD)
  install(FILES ${script} DESTINATION ${library_dir} RENAME libfakequant.so)
endif()
install(DIRECTORY include/fakequant DESTINATION ${include_dir})
install(EXPORT fakequantTargets NAMESPACE fakequant:: DESTINATION ${package_dir})
write_basic_package_version_file(fakequantConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/fakequantConfig.cmake ${PROJECT_BINARY_DIR}/fakequantConfigVersion.cmake
              ops/paddle/Paddle.cmake ops/paddle/find_paddle.py DESTINATION ${package_dir})
