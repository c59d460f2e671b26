# The component "library" is what C and C++ programs use. The component "python" goes into the wheel.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(headers ${PROJECT_SOURCE_DIR}/include/ ${PROJECT_BINARY_DIR}/include/)

add_library(hotgemm_tile INTERFACE)
target_compile_features(hotgemm_tile INTERFACE cuda_std_17)
set_target_properties(hotgemm_tile PROPERTIES EXPORT_NAME tile)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/hotgemm)
set(version_file ${PROJECT_BINARY_DIR}/hotgemmConfigVersion.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY SameMajorVersion)
install(TARGETS hotgemm hotgemm_tile EXPORT hotgemm COMPONENT library INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${headers} TYPE INCLUDE COMPONENT library)
install(EXPORT hotgemm FILE hotgemmConfig.cmake NAMESPACE hotgemm:: DESTINATION ${package_folder} COMPONENT library)
install(FILES ${version_file} DESTINATION ${package_folder} COMPONENT library)

# What `hotgemm export-solution` picks its files from.
if(HOTGEMM_BUILD_TORCH)
  install(DIRECTORY ${headers} src/families src/formats src/kernels src/launch src/plan src/solution DESTINATION hotgemm/lib/source
          COMPONENT python PATTERN instances* EXCLUDE)
endif()
