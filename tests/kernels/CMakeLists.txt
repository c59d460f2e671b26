# One set of tests, which call only the C API, linked three ways.
file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_library(kernel_tests OBJECT case.cpp matrix.cpp operands.cpp product.cpp quantized.cpp reference.cpp ${test_sources})
target_compile_features(kernel_tests PUBLIC cxx_std_20)
target_compile_options(kernel_tests PRIVATE -O2 -fopenmp-simd)
target_include_directories(kernel_tests PUBLIC ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(kernel_tests PUBLIC GTest::gmock GTest::gtest_main nlohmann_json::nlohmann_json)

foreach(name twin twin_sanitized)
  add_executable(${name}_tests backend_twin.cpp)
  target_link_libraries(${name}_tests PRIVATE hotgemm_${name} kernel_tests)
  add_dependencies(cpu_tests ${name}_tests)
endforeach()
add_test(NAME twin_every_kernel COMMAND twin_tests --gtest_filter=Every/*)
add_test(NAME twin_properties COMMAND twin_tests --gtest_filter=-Every/*)
add_test(NAME twin_sanitized COMMAND twin_sanitized_tests --gtest_filter=-Every/*)
set_tests_properties(twin_sanitized PROPERTIES ENVIRONMENT HOTGEMM_TEST_SEEDS=8)

# It looks for libhotgemm.so beside itself first, so the two files can be copied to a machine that has a GPU.
add_executable(gpu_tests backend_gpu.cpp)
target_link_libraries(gpu_tests PRIVATE kernel_tests hotgemm CUDA::cudart_static)
set_target_properties(gpu_tests PROPERTIES BUILD_RPATH "$ORIGIN" BUILD_RPATH_USE_ORIGIN ON)
add_test(NAME gpu COMMAND gpu_tests)
set_tests_properties(gpu PROPERTIES SKIP_REGULAR_EXPRESSION "no usable GPU")
