# The engine that runs the library's sm_90 machine code behind the harness.

# NVIDIA's Python packages put the tools in site-packages, and a full toolkit has them beside nvcc.
find_package(Python QUIET COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*sys.path, sep=';', end='')"
  OUTPUT_VARIABLE folders ERROR_QUIET)
list(TRANSFORM folders APPEND /nvidia/cu13/bin)
find_program(SAMEDRAW_CUOBJDUMP cuobjdump HINTS ${folders} ${CUDAToolkit_BIN_DIR})
find_program(SAMEDRAW_NVDISASM nvdisasm HINTS ${folders} ${CUDAToolkit_BIN_DIR})

set(missing "")
if(NOT SAMEDRAW_HAS_CUDA)
  set(missing "there is no machine code, since ${cuda_problem}")
elseif(NOT 90 IN_LIST archs)
  set(missing "the kernels were built for ${arch_list}, and SAMEDRAW_CUDA_ARCHS must include 90")
elseif(NOT SAMEDRAW_CUOBJDUMP OR NOT SAMEDRAW_NVDISASM)
  set(missing "cuobjdump or nvdisasm was not found, which requirements-dev.txt installs")
endif()
# Python reads the reason too.
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/missing.txt "${missing}")
if(missing)
  message(STATUS "Leaving out the tests of the machine code: ${missing}")
  add_test(NAME Sass.CannotRunInThisBuild
    COMMAND ${CMAKE_COMMAND} -E cat ${CMAKE_CURRENT_BINARY_DIR}/missing.txt)
  set_tests_properties(Sass.CannotRunInThisBuild PROPERTIES SKIP_REGULAR_EXPRESSION .)
  return()
endif()

# Makes NAME.sass from nvcc's object files, and a target NAME_listing for it.
function(add_listing name)
  set(parts "")
  foreach(object IN LISTS ARGN)
    cmake_path(GET object FILENAME part)
    add_custom_command(
      OUTPUT ${part}.sass
      COMMAND ${CMAKE_COMMAND} -DCUOBJDUMP=${SAMEDRAW_CUOBJDUMP} -DNVDISASM=${SAMEDRAW_NVDISASM}
        -DOBJECT=${object} -DLISTING=${CMAKE_CURRENT_BINARY_DIR}/${part}.sass
        -P ${CMAKE_CURRENT_SOURCE_DIR}/disassemble.cmake
      DEPENDS ${object} disassemble.cmake
      VERBATIM)
    list(APPEND parts ${part}.sass)
  endforeach()
  add_custom_command(OUTPUT ${name}.sass COMMAND cat ${parts} >${name}.sass DEPENDS ${parts})
  add_custom_target(${name}_listing DEPENDS ${name}.sass)
endfunction()
add_listing(kernels ${kernels})
add_dependencies(kernels_listing samedraw_kernels_cuda)

# Linked as objects, these take the place of the real runtime under the library's own kernels.
add_library(sass_engine OBJECT
  control_opcodes.cpp decoder.cpp engine.cpp float_opcodes.cpp integer_opcodes.cpp listing.cpp
  machine.cpp memory_opcodes.cpp runtime.cpp timing.cpp)
target_link_libraries(sass_engine PUBLIC cuda_harness samedraw)
target_compile_options(sass_engine PRIVATE -O2 -ftree-vectorize -fno-trapping-math
  $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-march=native>)
set_source_files_properties(engine.cpp PROPERTIES
  COMPILE_DEFINITIONS SAMEDRAW_SASS_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE cuda_headers)
set_source_files_properties(runtime.cpp PROPERTIES COMPILE_OPTIONS "${cuda_headers}")

add_library(sass_backend MODULE ../harness_backend.cpp counts.cpp)
target_link_libraries(sass_backend PRIVATE harnessed_host sass_engine)
add_dependencies(sass_backend kernels_listing)

add_custom_command(
  OUTPUT probes.o
  COMMAND ${CMAKE_CUDA_COMPILER_LAUNCHER} ${nvcc} -fmad=false -gencode=arch=compute_90,code=sm_90
    -c ${CMAKE_CURRENT_SOURCE_DIR}/probes.cu -o probes.o
  DEPENDS probes.cu
  VERBATIM)
add_listing(probes ${CMAKE_CURRENT_BINARY_DIR}/probes.o)

add_executable(sass_test engine_test.cpp library_test.cpp opcodes_test.cpp)
target_compile_options(sass_test PRIVATE -O0)
target_link_libraries(sass_test PRIVATE harnessed_host sass_engine cuda_parity_tests GTest::gtest_main)
add_dependencies(sass_test kernels_listing probes_listing)
gtest_discover_tests(sass_test TEST_PREFIX Sass. DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
