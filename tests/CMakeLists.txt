find_package(GTest)
if(NOT GTest_FOUND)
  message(WARNING "GoogleTest was not found (on Debian: apt-get install libgtest-dev libgmock-dev)")
  return()
endif()
include(GoogleTest)

# samedraw_add_test(name sources...) makes one GoogleTest program.
function(samedraw_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE samedraw GTest::gtest_main GTest::gmock)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
endfunction()

samedraw_add_test(golden_test runner/golden_test.cpp)
target_compile_definitions(golden_test PRIVATE
  SAMEDRAW_GOLDEN_FILE="${CMAKE_CURRENT_SOURCE_DIR}/golden.txt")

samedraw_add_test(dp_test dp/dp_test.cpp)
