# Eigen's headers as the target fakequant_eigen: the system's, else those of the cmeel-eigen wheel.
# Set FAKEQUANT_EIGEN_DIR to use another copy.

set(eigen_hints "")
if(Python_EXECUTABLE)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import sys; print(*(p + '/cmeel.prefix/include' for p in sys.path), sep=';', end='')"
    OUTPUT_VARIABLE eigen_hints)
endif()
# pip's build environment moves between builds.
if(FAKEQUANT_EIGEN_DIR AND NOT EXISTS ${FAKEQUANT_EIGEN_DIR})
  unset(FAKEQUANT_EIGEN_DIR CACHE)
endif()
find_path(FAKEQUANT_EIGEN_DIR Eigen/Core PATHS ${eigen_hints} PATH_SUFFIXES eigen3)
if(NOT FAKEQUANT_EIGEN_DIR)
  message(FATAL_ERROR "Eigen 3.4 was not found. Install libeigen3-dev, or set FAKEQUANT_EIGEN_DIR.")
endif()

# We use its packets, which are internal and change between versions.
file(STRINGS ${FAKEQUANT_EIGEN_DIR}/Eigen/src/Core/util/Macros.h eigen_version
     REGEX "^#define EIGEN_(WORLD_VERSION 3|MAJOR_VERSION 4)$")
list(LENGTH eigen_version matches)
if(NOT matches EQUAL 2)
  message(FATAL_ERROR "${FAKEQUANT_EIGEN_DIR} is not Eigen 3.4. Set FAKEQUANT_EIGEN_DIR to a copy.")
endif()

add_library(fakequant_eigen INTERFACE)
target_include_directories(fakequant_eigen SYSTEM INTERFACE ${FAKEQUANT_EIGEN_DIR})
target_compile_definitions(fakequant_eigen INTERFACE EIGEN_MPL2_ONLY)
