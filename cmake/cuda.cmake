# The CUDA backend, if nvcc is found. The first two settings can also come from the environment.

set(SAMEDRAW_CUDA "" CACHE STRING "ON demands the CUDA backend and OFF leaves it out")
set(SAMEDRAW_CUDA_ARCHS "" CACHE STRING "GPU architectures to build for, such as 80;90")
option(SAMEDRAW_TEST_HARNESS "Test the CUDA source on the CPU even with SAMEDRAW_CUDA=OFF" OFF)
foreach(setting SAMEDRAW_CUDA SAMEDRAW_CUDA_ARCHS)
  if(${setting} STREQUAL "")
    set(${setting} "$ENV{${setting}}")
  endif()
endforeach()

set(SAMEDRAW_CUDA_HOST_SOURCES backend.cpp events.cpp gpu.cpp queue.cpp self_check.cpp pinned_chunks.cpp)
list(TRANSFORM SAMEDRAW_CUDA_HOST_SOURCES PREPEND ${PROJECT_SOURCE_DIR}/sampling/cuda/host/)

# Sets `problem` to the reason why the backend cannot be built, if there is one.
macro(find_cuda problem)
  find_package(CUDAToolkit 12 QUIET)
  set(nvcc ${CUDAToolkit_NVCC_EXECUTABLE} -ccbin ${CMAKE_CXX_COMPILER} -std=c++20)
  if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
    set(${problem} "nvcc 12 or later was not found")
  else()
    execute_process(COMMAND ${nvcc} -x cu -E /dev/null
      RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE errors)
    if(failed)
      set(${problem} "nvcc does not work with ${CMAKE_CXX_COMPILER}:\n${errors}")
    endif()
  endif()
endmacro()

string(TOUPPER "${SAMEDRAW_CUDA}" wanted)
set(cuda_problem "")
if(wanted STREQUAL "" OR wanted STREQUAL "AUTO" OR wanted)
  find_cuda(cuda_problem)
  if(cuda_problem AND wanted AND NOT wanted STREQUAL "AUTO")
    message(FATAL_ERROR "SAMEDRAW_CUDA is ON, but ${cuda_problem}")
  endif()
else()
  set(cuda_problem "SAMEDRAW_CUDA is OFF")
endif()
if(cuda_problem)
  message(STATUS "Building for the CPU alone: ${cuda_problem}")
  target_sources(samedraw PRIVATE sampling/device/no_cuda.cpp)
  set(SAMEDRAW_HAS_CUDA OFF)
  return()
endif()
set(SAMEDRAW_HAS_CUDA ON)

string(REGEX MATCHALL "[0-9]+" archs "${SAMEDRAW_CUDA_ARCHS}")
if(NOT archs AND SAMEDRAW_TESTS)
  # One is enough for development: that of the first GPU, if there is one.
  execute_process(COMMAND nvidia-smi --id=0 --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capability ERROR_QUIET)
  set(archs 90)
  if(capability MATCHES "^([89]|[1-9][0-9])\\.([0-9])")
    set(archs ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
  endif()
elseif(NOT archs)
  execute_process(COMMAND ${CUDAToolkit_NVCC_EXECUTABLE} --list-gpu-code OUTPUT_VARIABLE known)
  foreach(arch 80 90 100 120)
    if(known MATCHES "sm_${arch}\n")
      list(APPEND archs ${arch})
    endif()
  endforeach()
endif()
list(SORT archs COMPARE NATURAL)
list(GET archs 0 oldest)
if(oldest LESS 80)
  message(FATAL_ERROR "SAMEDRAW_CUDA_ARCHS is '${SAMEDRAW_CUDA_ARCHS}', but each must be 80 or more, as in 80;90")
endif()
list(JOIN archs "," arch_list)
message(STATUS "Building the CUDA backend for ${arch_list}")

# IEEE arithmetic with no contraction, as on the CPU. The oldest architecture's PTX serves GPUs that
# have no code of their own, and stays uncompressed so that a test can read what was built.
set(nvcc_flags -O2 -fmad=false -ftz=false -prec-div=true -prec-sqrt=true --expt-relaxed-constexpr
  -Xfatbin=-compress=false -Xcompiler=-fPIC,-fvisibility=hidden
  -gencode=arch=compute_${oldest},code=compute_${oldest})
foreach(arch ${archs})
  list(APPEND nvcc_flags -gencode=arch=compute_${arch},code=sm_${arch})
endforeach()
if(SAMEDRAW_WERROR)
  list(APPEND nvcc_flags -Werror=all-warnings)
endif()

# Plain commands, since CMake's own CUDA support knows C++20 only from 3.25.2 on. The slowest come first.
set(kernels "")
foreach(unit kernels/shards kernels/small_shards kernels/marked_step kernels/step kernels/small_step
             kernels/score kernels/first_read kernels/others launch)
  cmake_path(GET unit FILENAME name)
  set(object ${PROJECT_BINARY_DIR}/cuda_${name}.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${CMAKE_CUDA_COMPILER_LAUNCHER} ${nvcc} ${nvcc_flags} --threads 4
      -I${PROJECT_SOURCE_DIR} -I${PROJECT_SOURCE_DIR}/include
      -MD -MF ${object}.d -c ${PROJECT_SOURCE_DIR}/sampling/cuda/${unit}.cu -o ${object}
    DEPENDS sampling/cuda/${unit}.cu
    DEPFILE ${object}.d
    COMMENT "Building sampling/cuda/${unit}.cu for ${arch_list}"
    VERBATIM)
  list(APPEND kernels ${object})
endforeach()
# With a target of its own it is built beside the CPU's kernels, not after them.
add_custom_target(samedraw_kernels_cuda DEPENDS ${kernels})
add_dependencies(samedraw samedraw_kernels_cuda)
target_sources(samedraw PRIVATE ${kernels} ${SAMEDRAW_CUDA_HOST_SOURCES})
set_source_files_properties(sampling/cuda/host/backend.cpp PROPERTIES
  COMPILE_DEFINITIONS "SAMEDRAW_CUDA_ARCH_LIST=${arch_list}")
target_link_libraries(samedraw PRIVATE CUDA::cudart_static)
