# Programs written against each release. They stay as they are, so a failure here is a break in the library.
function(add_released version name source backend)
  set(target released_${version}_${name})
  add_executable(${target} ${version}/${source})
  target_compile_options(${target} PRIVATE -O0)
  target_link_libraries(${target} PRIVATE ${backend} m)
  add_test(NAME ${target} COMMAND ${target})
  add_dependencies(cpu_tests ${target})
endfunction()

foreach(version 0.1.1 0.2.0)
  add_released(${version} c_api c_api.c hotgemm_twin)
  # That release's header hides today's, which makes this a binary that was built then.
  add_released(${version} c_abi c_api.c hotgemm_twin)
  target_include_directories(released_${version}_c_abi BEFORE PRIVATE ${version}/include)
endforeach()

add_released(0.1.1 wrapper wrapper.cpp hotgemm_twin)
set_source_files_properties(0.1.1/tile.cu PROPERTIES LANGUAGE CXX)
add_released(0.1.1 tile tile.cu twin_core)
