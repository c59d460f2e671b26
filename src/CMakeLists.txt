file(GLOB HOTGEMM_HOST_SOURCES CONFIGURE_DEPENDS api/*.cpp experts/*.cpp families/*.cpp launch/*.cpp launch/instances/*.cpp plan/*.cpp)
file(GLOB HOTGEMM_KERNEL_SOURCES CONFIGURE_DEPENDS launch/instances/*.cu)
list(REVERSE HOTGEMM_KERNEL_SOURCES) # the slowest to compile come first
set(HOTGEMM_DEFINITIONS HOTGEMM_VERSION="${PROJECT_VERSION}" $<$<BOOL:${HOTGEMM_OTHER_GPUS}>:HOTGEMM_OTHER_GPUS>)

add_library(hotgemm SHARED ${HOTGEMM_KERNEL_SOURCES} launch/driver.cu ${HOTGEMM_HOST_SOURCES})
set_target_properties(hotgemm PROPERTIES CUDA_ARCHITECTURES OFF CUDA_RUNTIME_LIBRARY Static)
target_include_directories(
  hotgemm
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
  PRIVATE . ${PROJECT_BINARY_DIR}/include)
target_include_directories(hotgemm SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(hotgemm PRIVATE ${HOTGEMM_DEFINITIONS}
                                           $<$<BOOL:${HOTGEMM_BOUNDED_WAITS}>:HOTGEMM_BOUNDED_WAITS>)
target_compile_options(
  hotgemm PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-missing-field-initializers>
                  $<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills>)
target_link_options(hotgemm PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
# A square root that must set errno cannot be vectorized, and pricing one plan takes dozens.
set_source_files_properties(plan/cost.cpp plan/grouped_cost.cpp PROPERTIES COMPILE_OPTIONS -fno-math-errno)

# Code from compute_80 must never reach sm_90 or a later card: it does not wait for the previous grid. Blackwell shares
# Hopper's PTX, which saves a pass of the compiler, except where it needs other launch bounds.
set(for_hopper "-gencode=arch=compute_90a,code=[sm_90a,compute_90a]")
set(from_sm90 "-gencode=arch=compute_90,code=[sm_90,compute_90]")
if(HOTGEMM_OTHER_GPUS)
  set(for_blackwell "-gencode=arch=compute_100,code=[sm_100,sm_120]")
  set(for_all_others "-gencode=arch=compute_90,code=[sm_100,sm_120]" "-gencode=arch=compute_80,code=sm_80")
endif()
foreach(source ${HOTGEMM_KERNEL_SOURCES} launch/driver.cu)
  if(source MATCHES "/(gemv|swapped|upright|wide)[^/]*$")
    set(targets ${for_hopper})
  elseif(source MATCHES "/tcgen05[^/]*$")
    set(targets "-gencode=arch=compute_100f,code=sm_100f")
  elseif(source MATCHES "/narrow[^/]*$")
    set(targets ${from_sm90} ${for_blackwell})
  else()
    set(targets ${from_sm90} ${for_all_others})
  endif()
  set_source_files_properties(${source} PROPERTIES COMPILE_OPTIONS "${targets}")
endforeach()

# ptxas reports a spill or a serialized wgmma and carries on. Either costs much of a kernel's speed, so both stop us.
set_property(TARGET hotgemm PROPERTY CUDA_COMPILER_LAUNCHER sh ${PROJECT_SOURCE_DIR}/cmake/strict_ptxas.sh
                                     ${CMAKE_CUDA_COMPILER_LAUNCHER})

return(PROPAGATE HOTGEMM_HOST_SOURCES HOTGEMM_KERNEL_SOURCES HOTGEMM_DEFINITIONS)
