# The extension module samedraw._C. It finds torch when it is imported, and is built without it.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# The folder of the first of these packages that is installed. It imports none of them.
function(find_python_package variable wanted)
  foreach(name ${wanted} ${ARGN})
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
        "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
    if(NOT failed)
      set(${variable} ${folder} PARENT_SCOPE)
      return()
    endif()
  endforeach()
  message(FATAL_ERROR "Building samedraw needs ${wanted}: ${Python_EXECUTABLE} -m pip install ${wanted}")
endfunction()

# torch's copy of the headers serves on a machine where nothing can be installed.
find_python_package(PYBIND11_DIR pybind11 torch)
find_python_package(dlpack_package tvm_ffi torch)
find_path(DLPACK_DIR dlpack.h PATHS ${dlpack_package}/include PATH_SUFFIXES dlpack ATen
  NO_DEFAULT_PATH NO_CACHE REQUIRED)

# These do not link to the library, which would make them wait for nvcc before they compile.
add_library(samedraw_bindings OBJECT
  bindings/calls/dp.cpp
  bindings/calls/output.cpp
  bindings/calls/output_handle.cpp
  bindings/calls/processors.cpp
  bindings/calls/runner.cpp
  bindings/calls/score.cpp
  bindings/calls/stateless.cpp
  bindings/calls/watermark.cpp
  bindings/convert/lists.cpp
  bindings/convert/options.cpp
  bindings/convert/params.cpp
  bindings/convert/token_ids.cpp
  bindings/convert/values.cpp
  bindings/module.cpp
  bindings/torch/libtorch.cpp
  bindings/torch/pinned_storages.cpp
  bindings/torch/process_group.cpp
  bindings/torch/tensors.cpp)
target_include_directories(samedraw_bindings SYSTEM PRIVATE ${PYBIND11_DIR}/include ${DLPACK_DIR})
target_compile_definitions(samedraw_bindings PRIVATE SAMEDRAW_VERSION="${PROJECT_VERSION}")
target_compile_options(samedraw_bindings PRIVATE $<$<CONFIG:Release>:-O2>)
target_link_libraries(samedraw_bindings PRIVATE Python::Module)
if(SAMEDRAW_QUICK_BUILD)
  target_compile_options(samedraw_bindings PRIVATE -O0)
  # Most of a file's time goes to pybind11's own templates, which one unit instantiates once.
  set_target_properties(samedraw_bindings PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
endif()
Python_add_library(_C MODULE WITH_SOABI $<TARGET_OBJECTS:samedraw_bindings>)
target_link_libraries(_C PRIVATE samedraw ${CMAKE_DL_LIBS})
# The C++ and CUDA runtimes that are linked in must not stand in for torch's, nor those for them.
file(CONFIGURE OUTPUT exports.map CONTENT
  "{ global: PyInit__C; samedraw_set_backend_factory; local: *; };\n")
target_link_options(_C PRIVATE LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map)
install(TARGETS _C DESTINATION samedraw COMPONENT python)
