file(GLOB HOTGEMM_HOST_SOURCES CONFIGURE_DEPENDS api/*.cpp experts/*.cpp families/*.cpp launch/*.cpp launch/instances/*.cpp plan/*.cpp)
file(GLOB HOTGEMM_KERNEL_SOURCES CONFIGURE_DEPENDS launch/instances/*.cu)
list(REVERSE HOTGEMM_KERNEL_SOURCES) # the slowest to compile come first
set(any_gpu_sources ${HOTGEMM_KERNEL_SOURCES})
list(FILTER any_gpu_sources INCLUDE REGEX "/(experts|portable|staging|weights)[^/]*$")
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
                  $<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=[sm_90a,compute_90a] -Xptxas=--warn-on-spills>)
target_link_options(hotgemm PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
# A square root that must set errno cannot be vectorized, and pricing one plan takes dozens.
set_source_files_properties(plan/cost.cpp plan/grouped_cost.cpp PROPERTIES COMPILE_OPTIONS -fno-math-errno)
if(HOTGEMM_OTHER_GPUS)
  set_source_files_properties(
    ${any_gpu_sources} PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_80,code=[sm_80,sm_100,sm_120,compute_80]")
endif()

# ptxas reports a spill or a serialized wgmma and carries on. Either costs much of a kernel's speed, so both stop us.
set_property(TARGET hotgemm PROPERTY CUDA_COMPILER_LAUNCHER sh ${PROJECT_SOURCE_DIR}/cmake/strict_ptxas.sh
                                     ${CMAKE_CUDA_COMPILER_LAUNCHER})

return(PROPAGATE HOTGEMM_HOST_SOURCES HOTGEMM_KERNEL_SOURCES HOTGEMM_DEFINITIONS)
