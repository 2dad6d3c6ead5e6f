# Each <name>_fuzzer.cpp is a libFuzzer target, which ci/fuzz runs. Other builds only list them,
# for clang-tidy.
option(SAMEDRAW_FUZZ "Link the fuzz targets with libFuzzer" OFF)

file(GLOB sources CONFIGURE_DEPENDS *_fuzzer.cpp)
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  if(SAMEDRAW_FUZZ)
    add_executable(${name} ${source})
    target_link_options(${name} PRIVATE -fsanitize=fuzzer)
  else()
    add_library(${name} OBJECT EXCLUDE_FROM_ALL ${source})
  endif()
  target_link_libraries(${name} PRIVATE samedraw)
endforeach()
