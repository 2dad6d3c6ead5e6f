# The CUDA backend's own source, built by the C++ compiler against the harness. It needs no nvcc.

if(SAMEDRAW_CUDA MATCHES "^(OFF|off|0)$" AND NOT SAMEDRAW_TEST_HARNESS)
  return()
endif()
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|aarch64")
  message(WARNING "The CUDA harness runs only on Linux, on x86-64 and AArch64: its tests are left out")
  return()
endif()

add_library(cuda_harness STATIC
  harness/fiber.cpp harness/memory.cpp harness/scheduler.cpp harness/streams.cpp)
target_include_directories(cuda_harness BEFORE PUBLIC harness)
target_compile_options(cuda_harness PRIVATE -O2 -fno-sanitize=all)

# The harness knows a barrier by the return addresses on a thread's stack. So code that runs in it
# keeps frame pointers, and the compiler may neither merge two calls nor copy one into both arms of
# a branch. Under other compilers a barrier is known by its line alone.
function(compile_as_kernels)
  if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    return()
  endif()
  foreach(target IN LISTS ARGN)
    target_compile_definitions(${target} PRIVATE HARNESS_COMPARES_CALL_PATHS)
    target_compile_options(${target} PRIVATE
      -fno-omit-frame-pointer -fno-optimize-sibling-calls -fno-crossjumping -fno-tree-tail-merge
      -fno-thread-jumps -fno-split-paths -fno-unswitch-loops -freorder-blocks-algorithm=simple)
  endforeach()
endfunction()

# Linked as objects, these take the place of the library's real CUDA backend, or of its stand-in.
function(add_harnessed name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PUBLIC cuda_harness samedraw)
  target_compile_definitions(${name} PRIVATE SAMEDRAW_CUDA_ARCH_LIST=90)
  # Shared memory is declared as one type and used as another, as it is on a device.
  target_compile_options(${name} PRIVATE -O2 PUBLIC -fno-strict-aliasing)
endfunction()
add_harnessed(harnessed_host ${SAMEDRAW_CUDA_HOST_SOURCES})
add_harnessed(harnessed_kernels kernels.cpp)
add_harnessed(cuda_parity_tests estimate_test.cpp parity_test.cpp shards_test.cpp spread_test.cpp)
target_link_libraries(cuda_parity_tests PUBLIC GTest::gmock)
target_compile_options(cuda_parity_tests PRIVATE -O0 -Wno-missing-field-initializers)

samedraw_add_test(cuda_harness_test harness_test.cpp)
target_link_libraries(cuda_harness_test PRIVATE cuda_harness)

samedraw_add_test(cuda_test
  backend_test.cpp drafting_test.cpp reading_test.cpp repetition_test.cpp scratch_test.cpp team_test.cpp)
target_link_libraries(cuda_test PRIVATE harnessed_host harnessed_kernels cuda_parity_tests)
target_compile_options(cuda_test PRIVATE -Wno-missing-field-initializers)
compile_as_kernels(cuda_harness harnessed_kernels cuda_harness_test cuda_test)

if(SAMEDRAW_PYTHON)
  add_library(harness_backend MODULE harness_backend.cpp)
  target_link_libraries(harness_backend PRIVATE harnessed_host harnessed_kernels)
endif()

add_subdirectory(sass)

# ThreadSanitizer sees the kernels alone, and only barriers order their threads.
include(CheckCXXSourceRuns)
set(CMAKE_REQUIRED_FLAGS -fsanitize=thread)
set(CMAKE_REQUIRED_LINK_OPTIONS -fsanitize=thread)
get_directory_property(options COMPILE_OPTIONS)
if(NOT CMAKE_CROSSCOMPILING AND NOT "${CMAKE_CXX_FLAGS} ${options}" MATCHES "-fsanitize=")
  check_cxx_source_runs("int main() {}" SAMEDRAW_HAS_TSAN)
endif()
if(NOT SAMEDRAW_HAS_TSAN)
  add_test(NAME CudaRaces.ThreadSanitizerCannotRunInThisBuild COMMAND ${CMAKE_COMMAND} -E false)
  set_tests_properties(CudaRaces.ThreadSanitizerCannotRunInThisBuild PROPERTIES SKIP_RETURN_CODE 1)
  return()
endif()

add_executable(cuda_planted_race planted_race.cpp)
target_link_libraries(cuda_planted_race PRIVATE cuda_harness)
add_executable(cuda_race_test kernels.cpp)
target_link_libraries(cuda_race_test PRIVATE harnessed_host cuda_parity_tests GTest::gtest_main)
compile_as_kernels(cuda_planted_race cuda_race_test)
foreach(target cuda_planted_race cuda_race_test)
  target_compile_options(${target} PRIVATE -O1 -g -fsanitize=thread)
  target_link_options(${target} PRIVATE -fsanitize=thread)
endforeach()

foreach(race read_after_write write_after_read shuffle_as_fence warp_fence_across_warps
             plain_increment between_blocks)
  add_test(NAME CudaRaces.Reported/${race} COMMAND cuda_planted_race ${race})
  set_tests_properties(CudaRaces.Reported/${race} PROPERTIES
    PASS_REGULAR_EXPRESSION "ThreadSanitizer: data race")
  add_test(NAME CudaRaces.NotReportedOnceMended/${race} COMMAND cuda_planted_race ${race} mended)
endforeach()
add_test(NAME CudaRaces.TheKernelsHaveNone COMMAND cuda_race_test --gtest_filter=*/Shuffled)
