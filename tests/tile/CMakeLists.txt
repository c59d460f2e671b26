set(tile_includes ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/tests/kernels)

add_executable(twin_tile_tests ../kernels/backend_twin.cpp)
add_executable(gpu_tile_tests ../kernels/backend_gpu.cpp)
foreach(name mma_test pipeline_test values_test)
  # A file has one language in a directory, so the twin's copy of a test is a link under another name.
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cu ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp SYMBOLIC)
  target_sources(twin_tile_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  target_sources(gpu_tile_tests PRIVATE ${name}.cu)
endforeach()

target_compile_options(twin_tile_tests PRIVATE -O0)
target_include_directories(twin_tile_tests PRIVATE . ${tile_includes})
target_link_libraries(twin_tile_tests PRIVATE twin_core GTest::gmock GTest::gtest_main)
add_test(NAME twin_tile COMMAND twin_tile_tests)
add_dependencies(cpu_tests twin_tile_tests)

set_target_properties(gpu_tile_tests PROPERTIES CUDA_ARCHITECTURES "80-virtual;90a-real" COMPILE_OPTIONS "")
target_compile_features(gpu_tile_tests PRIVATE cxx_std_20 cuda_std_20)
target_include_directories(gpu_tile_tests PRIVATE ${tile_includes} ${PROJECT_SOURCE_DIR}/include ${PROJECT_BINARY_DIR}/include)
target_link_libraries(gpu_tile_tests PRIVATE CUDA::cudart_static GTest::gmock GTest::gtest_main)
add_test(NAME gpu_tile COMMAND gpu_tile_tests)
set_tests_properties(gpu_tile PROPERTIES SKIP_REGULAR_EXPRESSION "no usable GPU")

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS mistakes.cu)
file(STRINGS mistakes.cu mistakes REGEX "MISTAKE == ")
foreach(line IN LISTS mistakes)
  string(REGEX MATCH "== ([0-9]+) +// (.*)" line "${line}")
  add_test(NAME tile_mistake_${CMAKE_MATCH_1}
           COMMAND ${CMAKE_CUDA_COMPILER} -std=c++17 -ptx -o /dev/null -w -DMISTAKE=${CMAKE_MATCH_1}
                   -I${PROJECT_SOURCE_DIR}/include -I${PROJECT_BINARY_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR}/mistakes.cu)
  set_tests_properties(tile_mistake_${CMAKE_MATCH_1} PROPERTIES PASS_REGULAR_EXPRESSION
                       "^[^\n]*error: static assertion failed[^\n]*${CMAKE_MATCH_2}")
endforeach()

# fp32 needs no tensor cores, so it builds even for nvcc's default target.
add_test(NAME tile_default_target
         COMMAND ${CMAKE_CUDA_COMPILER} -std=c++17 -cubin -o /dev/null -I${PROJECT_SOURCE_DIR}/include
                 -I${PROJECT_BINARY_DIR}/include ${PROJECT_SOURCE_DIR}/examples/tile/simple.cu)
