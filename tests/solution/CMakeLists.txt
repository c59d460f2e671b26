# Of the host's objects it takes those that a solution ships, so it fails to link if they come to need another.
set(solution ${PROJECT_SOURCE_DIR}/src/solution)
add_executable(solution_tests solution_test.cpp ${solution}/product.cpp ${solution}/shipped.cpp ../kernels/backend_twin.cpp
                              $<FILTER:$<TARGET_OBJECTS:twin_host>,EXCLUDE,/api/[^/]*$>)
target_compile_options(solution_tests PRIVATE -O0)
target_include_directories(solution_tests PRIVATE ../kernels ../tile)
target_link_libraries(solution_tests PRIVATE twin_core GTest::gtest_main)
add_dependencies(solution_tests twin_host)
add_test(NAME solution COMMAND solution_tests)
add_dependencies(cpu_tests solution_tests)
