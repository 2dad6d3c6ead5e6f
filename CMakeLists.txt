cmake_minimum_required(VERSION 3.24)

file(STRINGS pyproject.toml version_line REGEX "^version = ")
string(REGEX MATCH "[0-9.]+" version "${version_line}")
project(samedraw VERSION ${version} LANGUAGES CXX)

string(COMPARE NOTEQUAL "${SKBUILD}" "" built_by_pip)
option(SAMEDRAW_PYTHON "Build the Python extension" ${built_by_pip})
option(SAMEDRAW_TESTS "Build the tests and the examples" OFF)
option(SAMEDRAW_WERROR "Treat warnings as errors" OFF)
option(SAMEDRAW_DEBUG_CHECKS "Verify the library's own invariants as it runs" OFF)
option(SAMEDRAW_QUICK_BUILD "Build for this processor alone, and optimise only the kernels" OFF)
option(SAMEDRAW_EMULATE_AVX512 "Build the 16-lane kernels for AVX2, to test them anywhere" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

# Results are the same on every processor only if the compiler fuses and reorders nothing.
add_compile_options(
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-fast-math;-fno-math-errno;-Wall;-Wextra>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${SAMEDRAW_WERROR}>>:-Werror>")

if(SAMEDRAW_QUICK_BUILD)
  add_compile_options(-O0)
endif()

if(SAMEDRAW_DEBUG_CHECKS)
  add_compile_definitions(SAMEDRAW_DEBUG_CHECKS)
endif()

find_package(Threads REQUIRED)

# For this project's own targets. Those that link to the library see only the public headers.
include_directories(${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)

add_library(samedraw STATIC
  runner/checks.cpp
  runner/config.cpp
  runner/outputs/assemble.cpp
  runner/outputs/lists.cpp
  runner/outputs/output.cpp
  runner/outputs/packing.cpp
  runner/outputs/padding.cpp
  runner/requests/controls.cpp
  runner/requests/footprint.cpp
  runner/requests/histories.cpp
  runner/requests/params.cpp
  runner/requests/penalty_counts.cpp
  runner/requests/request_table.cpp
  runner/requests/seeds.cpp
  runner/requests/slot_builder.cpp
  runner/requests/stored_request.cpp
  runner/requests/watermark_detector.cpp
  runner/requests/watermark_keys.cpp
  runner/runner.cpp
  runner/scorer.cpp
  runner/stateless.cpp
  runner/steps/processors.cpp
  runner/steps/proposer.cpp
  runner/steps/scratch_budget.cpp
  runner/steps/stepper.cpp
  sampling/device/backend.cpp
  sampling/jobs/plan.cpp
  sampling/jobs/shard_plan.cpp
  sampling/support/debug_check.cpp
  sampling/support/refuse.cpp)
add_library(samedraw::samedraw ALIAS samedraw)
target_compile_features(samedraw PUBLIC cxx_std_20)
target_include_directories(samedraw PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(samedraw PUBLIC Threads::Threads)

if(SAMEDRAW_QUICK_BUILD)
  set_target_properties(samedraw PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  # GCC takes the included sources for headers.
  target_compile_options(samedraw PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
endif()

include(cmake/cpu.cmake)
include(cmake/cuda.cmake)
include(cmake/dp.cmake)
include(cmake/install.cmake)

if(SAMEDRAW_PYTHON)
  include(cmake/python.cmake)
endif()

if(SAMEDRAW_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
