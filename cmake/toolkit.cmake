# Chooses nvcc, so it comes before project(). In order: the caller's choice, an installed toolkit that is new enough,
# and NVIDIA's wheels in the Python environment of the build.

if(NOT CMAKE_HOST_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "hotgemm needs Linux (on Windows, WSL 2), and this is ${CMAKE_HOST_SYSTEM_NAME}.")
endif()

function(hotgemm_require_cuda_13 accepted nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 13)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

function(hotgemm_choose_nvcc)
  find_program(python NAMES ${Python_EXECUTABLE} python3 NO_CACHE)
  execute_process(COMMAND "${python}" -c "import sys; print(*sys.path, sep=';', end='')"
                  OUTPUT_VARIABLE wheel_folders ERROR_QUIET)
  list(TRANSFORM wheel_folders APPEND /nvidia/cu13)
  find_program(nvcc nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
               PATHS /usr/local/cuda ${wheel_folders} PATH_SUFFIXES bin VALIDATOR hotgemm_require_cuda_13 NO_CACHE)
  if(NOT nvcc)
    message(FATAL_ERROR "hotgemm needs nvcc from CUDA 13.0 or later. Install the toolkit, or NVIDIA's wheels with "
                        "`pip install 'cuda-toolkit[nvcc,cccl]>=13,<14'`, or set CUDACXX to an nvcc.")
  endif()
  set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "The CUDA compiler")
endfunction()

if(NOT CMAKE_CUDA_COMPILER AND DEFINED ENV{CUDACXX})
  set(CMAKE_CUDA_COMPILER "$ENV{CUDACXX}" CACHE FILEPATH "The CUDA compiler")
elseif(NOT CMAKE_CUDA_COMPILER)
  hotgemm_choose_nvcc()
endif()

# The wheels keep their libraries in lib, while their nvcc looks in lib64, and they have no unversioned libcudart.so.
cmake_path(SET hotgemm_wheel_libraries NORMALIZE "${CMAKE_CUDA_COMPILER}/../../lib")
if(hotgemm_wheel_libraries MATCHES "/nvidia/cu13/lib$")
  string(APPEND CMAKE_CUDA_FLAGS_INIT " -L\"${hotgemm_wheel_libraries}\"")
  set(CUDA_CUDART "${hotgemm_wheel_libraries}/libcudart.so.13" CACHE FILEPATH "")
endif()
