# The binding uses libtorch's stable ABI as of 2.10 and no Python C API, so one binary serves every later PyTorch.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS "${torch_folder}/include/torch/csrc/stable/device.h")
  message(FATAL_ERROR "The PyTorch binding needs PyTorch 2.10 or later, and ${Python_EXECUTABLE} has none.")
endif()

# Everything that does not depend on the backend. The tests link it to the CPU twin too.
file(GLOB operator_sources CONFIGURE_DEPENDS *.cpp)
list(FILTER operator_sources EXCLUDE REGEX "/library\\.cpp$")
add_library(hotgemm_torch_operators OBJECT ${operator_sources})
target_compile_definitions(hotgemm_torch_operators PUBLIC TORCH_TARGET_VERSION=0x020a000000000000)
target_include_directories(hotgemm_torch_operators PUBLIC . .. ${PROJECT_SOURCE_DIR}/include)
target_include_directories(hotgemm_torch_operators SYSTEM PUBLIC "${torch_folder}/include")
target_link_libraries(hotgemm_torch_operators PUBLIC "${torch_folder}/lib/libtorch_cpu.so" ${CMAKE_DL_LIBS})

add_library(hotgemm_torch SHARED library.cpp)
target_link_libraries(hotgemm_torch PRIVATE hotgemm_torch_operators hotgemm)
# libtorch_cpu needs no path: Python has loaded it by then.
set_target_properties(hotgemm_torch PROPERTIES INSTALL_RPATH "$ORIGIN")

if(HOTGEMM_BUILD_TESTS)
  add_subdirectory(${PROJECT_SOURCE_DIR}/tests/python/twin twin)
endif()

install(TARGETS hotgemm hotgemm_torch LIBRARY DESTINATION hotgemm/lib COMPONENT python)
