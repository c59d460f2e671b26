add_library(solution_host OBJECT ${PROJECT_SOURCE_DIR}/src/solution/product.cpp
                                 ${PROJECT_SOURCE_DIR}/src/solution/shipped.cpp)
target_compile_options(solution_host PRIVATE -O0)
target_link_libraries(solution_host PRIVATE twin_headers)

# Of the host's objects it takes those that a solution ships, so it fails to link if they come to need another.
add_executable(solution_tests solution_test.cpp ../kernels/backend_twin.cpp
                              "$<FILTER:$<TARGET_OBJECTS:twin_host>,EXCLUDE,/(api|experts|instances)/[^/]*$>")
target_compile_options(solution_tests PRIVATE -O0)
target_include_directories(solution_tests PRIVATE ../kernels ../tile)
# clang-tidy reads these headers elsewhere, as the C++17 and CUDA that they are.
target_include_directories(solution_tests SYSTEM PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(solution_tests PRIVATE solution_host twin_core GTest::gtest_main)
add_dependencies(solution_tests twin_host)
add_test(NAME solution COMMAND solution_tests)
add_dependencies(cpu_tests solution_tests)
