# Data parallelism. The c10d collective is a header, so it needs nothing here.

target_sources(samedraw PRIVATE
  dp/group/channel.cpp
  dp/group/group.cpp
  dp/group/header.cpp
  dp/merged/merged_batch.cpp
  dp/merged/merged_changes.cpp
  dp/outputs.cpp
  dp/score.cpp
  dp/sharded/call_agreement.cpp
  dp/sharded/prompt_scores.cpp
  dp/sharded/rank_rows.cpp
  dp/sharded/sharded_batch.cpp
  dp/sharded/sharded_run.cpp
  dp/sharded/sharded_runner.cpp
  dp/sharded/sharded_start.cpp
  dp/sharded/sharded_stepper.cpp
  dp/sharded/step_messages.cpp)
set_source_files_properties(dp/group/channel.cpp PROPERTIES
  COMPILE_DEFINITIONS SAMEDRAW_VERSION="${PROJECT_VERSION}")

# A library of its own, so that the Python extension uses only the NCCL that torch loads.
if(SAMEDRAW_HAS_CUDA)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT PATH_SUFFIXES include)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2
    HINTS ${CUDAToolkit_LIBRARY_DIR} ENV NCCL_ROOT PATH_SUFFIXES lib)
endif()
if(SAMEDRAW_HAS_CUDA AND NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
  add_library(samedraw_nccl STATIC dp/group/nccl_collective.cpp)
  add_library(samedraw::nccl ALIAS samedraw_nccl)
  set_target_properties(samedraw_nccl PROPERTIES EXPORT_NAME nccl)
  target_include_directories(samedraw_nccl SYSTEM PUBLIC ${NCCL_INCLUDE_DIR})
  target_link_libraries(samedraw_nccl PUBLIC samedraw ${NCCL_LIBRARY} CUDA::cudart_static)
else()
  message(STATUS "Leaving out samedraw::nccl, which needs CUDA and NCCL (set NCCL_ROOT to find it)")
endif()
