# A user's project. ci/install builds it outside the tree, with a copy of examples/ beside it.
cmake_minimum_required(VERSION 3.24)
project(user LANGUAGES CXX)

find_package(samedraw 0.3 REQUIRED)
link_libraries(samedraw::samedraw)

# TORCH_DIR is the folder of the torch package or of libtorch. find_package(Torch) serves as well,
# where the CUDA toolkit that it demands is installed.
find_package(OpenMP REQUIRED)  # at::parallel_for needs it
add_library(torch INTERFACE)
target_include_directories(torch SYSTEM INTERFACE
  ${TORCH_DIR}/include ${TORCH_DIR}/include/torch/csrc/api/include)
target_link_directories(torch INTERFACE ${TORCH_DIR}/lib)
target_link_libraries(torch INTERFACE c10 torch_cpu OpenMP::OpenMP_CXX)

add_executable(engine_loop examples/engine_loop.cpp)
add_executable(libtorch_step examples/libtorch_step.cpp)
target_link_libraries(libtorch_step PRIVATE torch)
