# Data parallelism. The c10d collective is a header, so it needs nothing here.

target_sources(samedraw PRIVATE
  dp/group.cpp
  dp/header.cpp
  dp/layout.cpp
  dp/merged_batch.cpp
  dp/outputs.cpp
  dp/params_wire.cpp
  dp/sharded_runner.cpp
  dp/sharded_step.cpp)
set_source_files_properties(dp/group.cpp PROPERTIES
  COMPILE_DEFINITIONS SAMEDRAW_VERSION="${PROJECT_VERSION}")
