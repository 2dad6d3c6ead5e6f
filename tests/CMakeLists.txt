set(SAMEDRAW_GTEST_SOURCE "" CACHE PATH "GoogleTest's source, to build it for another processor")
if(SAMEDRAW_GTEST_SOURCE)
  set(INSTALL_GTEST OFF)
  add_subdirectory(${SAMEDRAW_GTEST_SOURCE} googletest EXCLUDE_FROM_ALL)
  foreach(target gtest gmock)
    target_compile_options(${target} PRIVATE -w -O0)
  endforeach()
else()
  find_package(GTest)
  if(NOT GTest_FOUND)
    # The library still builds, and ctest says what is missing.
    add_test(NAME GoogleTest.IsInstalled COMMAND sh -c
      "echo 'The tests need GoogleTest. On Debian: apt-get install libgtest-dev libgmock-dev' && false")
    return()
  endif()
endif()
include(GoogleTest)

# Tests take longer to compile than to run.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)

# samedraw_add_test(name sources...) makes one GoogleTest program.
function(samedraw_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE samedraw GTest::gtest_main GTest::gmock)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS sampling/*_test.cpp sampling/cpu/*_test.cpp)
samedraw_add_test(sampling_tests ${sources})
foreach(isa IN LISTS SAMEDRAW_ISAS)
  add_library(passes_${isa} OBJECT sampling/cpu/passes.cpp)
  target_link_libraries(passes_${isa} PRIVATE samedraw samedraw_isa_${isa})
  target_sources(sampling_tests PRIVATE $<TARGET_OBJECTS:passes_${isa}>)
  add_test(NAME Kernels.ShareNoFunctionWithOtherInstructionSets/${isa}
    COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
      -DOBJECT=$<TARGET_OBJECTS:samedraw_kernels_${isa}>
      -DSHARD_OBJECT=$<TARGET_OBJECTS:samedraw_shard_kernels_${isa}>
      -P ${CMAKE_CURRENT_SOURCE_DIR}/sampling/cpu/check_symbols.cmake)
  # Instrumented functions are too large to inline, and such a build runs only where it was made.
  if(CMAKE_CXX_FLAGS MATCHES "-fsanitize")
    set_tests_properties(Kernels.ShareNoFunctionWithOtherInstructionSets/${isa}
      PROPERTIES DISABLED ON)
  endif()
endforeach()

file(GLOB sources CONFIGURE_DEPENDS runner/*_test.cpp)
samedraw_add_test(runner_tests ${sources})
set_source_files_properties(runner/golden_test.cpp PROPERTIES
  COMPILE_DEFINITIONS SAMEDRAW_GOLDEN_FILE="${CMAKE_CURRENT_SOURCE_DIR}/golden.txt")

samedraw_add_test(dp_test
  dp/dp_test.cpp dp/nccl_version_test.cpp dp/score_test.cpp dp/shards_test.cpp
  ../dp/group/nccl_collective.cpp)
target_include_directories(dp_test BEFORE PRIVATE dp/fake_nccl)
target_compile_options(dp_test PRIVATE -Wno-missing-field-initializers)
if(TARGET samedraw_nccl)
  samedraw_add_test(nccl_test dp/nccl_test.cpp)
  target_link_libraries(nccl_test PRIVATE samedraw::nccl)
elseif(NCCL_INCLUDE_DIR)
  # With NCCL's header but not its library, this is only listed, for clang-tidy.
  add_library(nccl_sources OBJECT EXCLUDE_FROM_ALL dp/nccl_test.cpp)
  target_include_directories(nccl_sources SYSTEM PRIVATE ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
endif()

add_executable(engine_loop ${PROJECT_SOURCE_DIR}/examples/engine_loop.cpp)
target_link_libraries(engine_loop PRIVATE samedraw)
add_test(NAME Examples.TheEngineLoopRuns COMMAND engine_loop)
if(SAMEDRAW_PYTHON)
  # ci/install builds and runs this. Here it is only listed, for clang-tidy.
  add_library(user_programs OBJECT EXCLUDE_FROM_ALL ../examples/libtorch_step.cpp)
  find_python_package(torch_dir torch)
  target_include_directories(user_programs SYSTEM PRIVATE
    ${torch_dir}/include ${torch_dir}/include/torch/csrc/api/include)
  target_link_libraries(user_programs PRIVATE samedraw)
endif()

add_subdirectory(fuzz)
add_subdirectory(instructions)
add_subdirectory(cuda)
