# A user's project. ci/install builds it outside the tree, beside copies of the two examples.
cmake_minimum_required(VERSION 3.24)
project(user LANGUAGES CXX)

find_package(samedraw 0.1 REQUIRED)

add_executable(engine_loop engine_loop.cpp)
target_link_libraries(engine_loop PRIVATE samedraw::samedraw)

# TORCH_DIR is the folder of the torch package or of libtorch. find_package(Torch) serves as well,
# where the CUDA toolkit that it demands is installed.
add_executable(libtorch_step libtorch_step.cpp)
target_include_directories(libtorch_step SYSTEM PRIVATE ${TORCH_DIR}/include)
target_link_directories(libtorch_step PRIVATE ${TORCH_DIR}/lib)
find_package(OpenMP REQUIRED)  # at::parallel_for needs it
target_link_libraries(libtorch_step PRIVATE samedraw::samedraw c10 torch_cpu OpenMP::OpenMP_CXX)
