find_package(Boost 1.74 CONFIG REQUIRED COMPONENTS context)

# Everything that runs without a GPU. Building it never calls nvcc.
add_custom_target(cpu_tests)

set_source_files_properties(${HOTGEMM_KERNEL_SOURCES} PROPERTIES LANGUAGE CXX)

# Builds the product on the twin as libhotgemm_<name>, with any further arguments as compiler and linker flags.
function(add_twin name)
  add_library(${name}_headers INTERFACE)
  # The twin's directory comes first, so that its <hotgemm/ptx.cuh> hides the real one.
  target_include_directories(${name}_headers INTERFACE include ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src
                                                       ${PROJECT_BINARY_DIR}/include)
  target_include_directories(${name}_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
  target_compile_definitions(${name}_headers INTERFACE ${HOTGEMM_DEFINITIONS} HOTGEMM_DEVICE_CODE)
  target_compile_options(${name}_headers INTERFACE ${ARGN})
  target_link_options(${name}_headers INTERFACE ${ARGN})

  add_library(${name}_core OBJECT barrier.cpp driver.cpp fiber.cpp machine.cpp memory.cpp numbers.cpp tensor_core.cpp
                                  tensor_memory.cpp thread.cpp tma.cpp)
  target_compile_features(${name}_core PUBLIC cxx_std_20)
  target_compile_options(${name}_core PRIVATE -O2)
  target_link_libraries(${name}_core PUBLIC ${name}_headers Boost::context)

  add_library(${name}_host OBJECT ${HOTGEMM_HOST_SOURCES})
  target_compile_options(${name}_host PRIVATE -O1)
  target_link_libraries(${name}_host PUBLIC ${name}_headers)

  # Hundreds of kernels run for milliseconds each, so compiling them is what takes the time.
  add_library(${name}_kernels OBJECT ${HOTGEMM_KERNEL_SOURCES})
  target_compile_options(${name}_kernels PRIVATE -O0)
  target_link_libraries(${name}_kernels PUBLIC ${name}_headers)

  add_library(hotgemm_${name} SHARED)
  target_link_libraries(hotgemm_${name} PRIVATE ${name}_core ${name}_host ${name}_kernels PUBLIC ${name}_headers)
endfunction()

add_twin(twin)
add_twin(twin_sanitized -fsanitize=address,undefined -fno-sanitize-recover=all -g1)
target_compile_definitions(twin_sanitized_core PRIVATE HOTGEMM_TWIN_SANITIZED)

add_executable(twin_self_tests self_test.cpp tensor_memory_test.cpp)
target_compile_options(twin_self_tests PRIVATE -O0)
target_link_libraries(twin_self_tests PRIVATE twin_core GTest::gmock GTest::gtest_main)
add_test(NAME twin_self COMMAND twin_self_tests)
add_dependencies(cpu_tests twin_self_tests)
