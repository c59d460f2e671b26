enable_language(C)
find_package(GTest REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -Wno-unknown-pragmas -Wno-psabi)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

add_subdirectory(twin)
add_subdirectory(kernels)
add_subdirectory(tile)
add_subdirectory(examples)
add_subdirectory(solution)
add_subdirectory(released)

file(GLOB plan_test_sources CONFIGURE_DEPENDS plan/*.cpp)
add_executable(plan_tests ${plan_test_sources})
target_link_libraries(plan_tests PRIVATE twin_host twin_kernels twin_core GTest::gmock GTest::gtest_main
                                         nlohmann_json::nlohmann_json)
add_test(NAME plan COMMAND plan_tests)
add_dependencies(cpu_tests plan_tests)

# tools/tune/fit.py builds and runs this.
add_executable(tuner_features ${PROJECT_SOURCE_DIR}/tools/tune/features.cpp)
target_link_libraries(tuner_features PRIVATE twin_host twin_kernels twin_core)
