# The library goes inside the Python package, or else with its headers and a CMake package.

if(SKBUILD)
  install(TARGETS fakequant LIBRARY DESTINATION fakequant)
  return()
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/fakequant)
install(TARGETS fakequant EXPORT fakequant LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
install(DIRECTORY include/fakequant DESTINATION include)
install(EXPORT fakequant NAMESPACE fakequant:: FILE fakequantConfig.cmake
        DESTINATION ${package_dir})
write_basic_package_version_file(fakequantConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/fakequantConfigVersion.cmake DESTINATION ${package_dir})
