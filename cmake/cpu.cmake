# The CPU backend. Its kernels are compiled once per instruction set, and chosen at run time.

target_sources(samedraw PRIVATE
  sampling/cpu/backend.cpp
  sampling/cpu/isa.cpp
  sampling/cpu/noise_tables.cpp
  sampling/cpu/sort.cpp
  sampling/cpu/thread_pool.cpp)

if(SAMEDRAW_QUICK_BUILD)
  file(READ /proc/cpuinfo processor)
  set(only_isa portable)
  if(processor MATCHES " avx512dq .*avx512bw .*avx512vl")
    set(only_isa avx512)
  elseif(processor MATCHES " fma .* avx2")
    set(only_isa avx2)
  elseif(processor MATCHES " asimd")
    set(only_isa neon)
  endif()
  set_source_files_properties(sampling/cpu/isa.cpp PROPERTIES
    COMPILE_DEFINITIONS "SAMEDRAW_ONLY_ISA=${only_isa};SAMEDRAW_ONLY_ISA_NAME=\"${only_isa}\"")
endif()

# Records the set in SAMEDRAW_ISAS, and its flags in the target samedraw_isa_<name>.
macro(add_isa name lanes)
  add_library(samedraw_isa_${name} INTERFACE)
  target_compile_definitions(samedraw_isa_${name} INTERFACE
    SAMEDRAW_ISA=${name} SAMEDRAW_LANES=${lanes})
  # Optimised in every build type: an unoptimised build would emit standard-library functions
  # with this set's instructions, and the linker might give those to every caller.
  target_compile_options(samedraw_isa_${name} INTERFACE -O3 -Wno-psabi ${ARGN})
  foreach(part kernels shard_kernels)
    add_library(samedraw_${part}_${name} OBJECT sampling/cpu/${part}.cpp)
    target_link_libraries(samedraw_${part}_${name} PRIVATE samedraw_isa_${name})
    if(NOT only_isa OR only_isa STREQUAL ${name})
      target_sources(samedraw PRIVATE $<TARGET_OBJECTS:samedraw_${part}_${name}>)
    endif()
  endforeach()
  list(APPEND SAMEDRAW_ISAS ${name})
endmacro()

add_isa(portable 4)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mbmi -mbmi2 -mpopcnt)
  add_isa(avx2 8 ${avx2_flags})
  # With 16 registers GCC's usual order spills in the mass loop. These make it 10% faster on Zen 3.
  foreach(part kernels shard_kernels)
    target_compile_options(samedraw_${part}_avx2 PRIVATE
      "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns;-fsched-pressure;-fno-tree-reassoc>")
  endforeach()
  if(SAMEDRAW_EMULATE_AVX512)
    add_isa(avx512 16 ${avx2_flags})
    target_compile_definitions(samedraw PRIVATE SAMEDRAW_EMULATE_AVX512)
  else()
    add_isa(avx512 16 ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
    # GCC 12 warns about its own AVX-512 header.
    target_compile_options(samedraw_isa_avx512 INTERFACE
      "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_isa(neon 4 -DSAMEDRAW_USE_NEON)
endif()
