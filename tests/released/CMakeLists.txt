# Programs written against version 0.1.1. They stay as they are, so a failure here is a break in the library.
function(add_released name source backend)
  add_executable(released_${name} ${source})
  target_compile_options(released_${name} PRIVATE -O0)
  target_link_libraries(released_${name} PRIVATE ${backend} m)
  add_test(NAME released_${name} COMMAND released_${name})
  add_dependencies(cpu_tests released_${name})
endfunction()

add_released(c_api c_api.c hotgemm_twin)
add_released(wrapper wrapper.cpp hotgemm_twin)

# The header of 0.1.1 hides today's, which makes this a binary that was built then.
add_released(c_abi c_api.c hotgemm_twin)
target_include_directories(released_c_abi BEFORE PRIVATE include)

set_source_files_properties(tile.cu PROPERTIES LANGUAGE CXX)
add_released(tile tile.cu twin_core)
