# A project of its own, which uses the installed package:  cmake -S examples -B build/examples -D hotgemm_ROOT=PREFIX
cmake_minimum_required(VERSION 3.25)
set(CMAKE_BUILD_TYPE Release CACHE STRING "")
project(hotgemm_examples LANGUAGES C CXX CUDA)

find_package(hotgemm 0.1 REQUIRED)
find_package(CUDAToolkit 13.0 REQUIRED)

add_executable(int4 int4.c)
target_link_libraries(int4 PRIVATE hotgemm::hotgemm CUDA::cudart_static m)

foreach(name linear experts)
  add_executable(${name} ${name}.cpp)
  target_link_libraries(${name} PRIVATE hotgemm::hotgemm CUDA::cudart_static)
endforeach()

foreach(name simple epilogue softmax quantized pipelined)
  add_executable(tile_${name} tile/${name}.cu)
  target_link_libraries(tile_${name} PRIVATE hotgemm::tile)
endforeach()
set_target_properties(tile_simple tile_epilogue tile_softmax tile_quantized
                      PROPERTIES CUDA_ARCHITECTURES "80;90a-real")
set_target_properties(tile_pipelined PROPERTIES CUDA_ARCHITECTURES 90a-real)
