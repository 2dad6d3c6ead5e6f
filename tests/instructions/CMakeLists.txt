# For ci/instructions.py: the program that it counts, and what besides the source decides a count.
add_executable(workload_step EXCLUDE_FROM_ALL step.cpp)
target_link_libraries(workload_step PRIVATE samedraw)

set(toolchain ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} ${CMAKE_SYSTEM_PROCESSOR}
  ${CMAKE_BUILD_TYPE} ${CMAKE_CXX_FLAGS})
foreach(option SAMEDRAW_DEBUG_CHECKS SAMEDRAW_QUICK_BUILD)
  if(${option})
    list(APPEND toolchain ${option})
  endif()
endforeach()
list(JOIN toolchain " " toolchain)
file(CONFIGURE OUTPUT toolchain.txt CONTENT "${toolchain}")
