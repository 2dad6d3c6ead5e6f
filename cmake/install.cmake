# `cmake --install`: the library, its headers, and what find_package(samedraw) reads.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/samedraw)

install(TARGETS samedraw EXPORT samedraw COMPONENT cpp
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(TARGET samedraw_nccl)
  install(TARGETS samedraw_nccl EXPORT samedraw COMPONENT cpp)
endif()
install(DIRECTORY include/samedraw TYPE INCLUDE COMPONENT cpp)
install(EXPORT samedraw FILE samedraw-targets.cmake NAMESPACE samedraw::
  DESTINATION ${package_folder} COMPONENT cpp)

file(CONFIGURE OUTPUT samedraw-config.cmake @ONLY CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
set(samedraw_HAS_CUDA "@SAMEDRAW_HAS_CUDA@")
if(samedraw_HAS_CUDA)
  find_dependency(CUDAToolkit)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/samedraw-targets.cmake)
]])
write_basic_package_version_file(samedraw-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(
  FILES ${PROJECT_BINARY_DIR}/samedraw-config.cmake ${PROJECT_BINARY_DIR}/samedraw-config-version.cmake
  DESTINATION ${package_folder} COMPONENT cpp)
