# Every example checks its own result. Here each runs on the twin, with any further arguments as its command line.
enable_language(C)
add_library(host_runtime OBJECT host_runtime.cpp)
target_link_libraries(host_runtime PUBLIC twin_headers)

function(add_example source backend)
  cmake_path(GET source STEM name)
  add_executable(example_${name} ${PROJECT_SOURCE_DIR}/examples/${source})
  if(source MATCHES "\\.cu$")
    set_source_files_properties(${PROJECT_SOURCE_DIR}/examples/${source} PROPERTIES LANGUAGE CXX)
  endif()
  target_compile_options(example_${name} PRIVATE -O0)
  target_link_libraries(example_${name} PRIVATE host_runtime ${backend})
  add_test(NAME example_${name} COMMAND example_${name} ${ARGN})
  add_dependencies(cpu_tests example_${name})
endfunction()

add_example(int4.c hotgemm_twin)
add_example(linear.cpp hotgemm_twin)
add_example(experts.cpp hotgemm_twin)
add_example(tile/simple.cu twin_core 150 140 70)
add_example(tile/epilogue.cu twin_core 70 131 205)
add_example(tile/softmax.cu twin_core 70 21 72)
add_example(tile/quantized.cu twin_core 130 70 144)
add_example(tile/pipelined.cu twin_core 130 264 328)

add_executable(wrapper_tests wrapper_test.cpp)
target_link_libraries(wrapper_tests PRIVATE hotgemm_twin GTest::gmock GTest::gtest_main)
add_test(NAME wrapper COMMAND wrapper_tests)
add_dependencies(cpu_tests wrapper_tests)

foreach(language c c++)
  add_test(NAME initializers_${language}
           COMMAND ${CMAKE_C_COMPILER} -x ${language} -Wall -Wextra -Wpedantic -Werror -fsyntax-only
                   -I${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR}/initializers.c)
endforeach()
