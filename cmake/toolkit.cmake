# Chooses nvcc, so it comes before project(). In order: the caller's choice, an installed toolkit that is new enough,
# and NVIDIA's wheels, fetched into the build folder.

if(NOT CMAKE_HOST_SYSTEM_NAME STREQUAL "Linux")
  message(FATAL_ERROR "hotgemm needs Linux (on Windows, WSL 2), and this is ${CMAKE_HOST_SYSTEM_NAME}.")
endif()

function(hotgemm_require_cuda_13 accepted nvcc)
  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT banner MATCHES "release ([0-9]+)" OR CMAKE_MATCH_1 LESS 13)
    set(${accepted} FALSE PARENT_SCOPE)
  endif()
endfunction()

# The wheels cannot be build requirements in pyproject.toml: PyTorch pins another CUDA runtime in that environment.
function(hotgemm_fetch_nvcc nvcc)
  set(wheels "cuda-toolkit[nvcc,cccl]==13.0.*")
  set(folder "${CMAKE_BINARY_DIR}/cuda-toolkit")
  set(root "${folder}/nvidia/cu13")
  set(${nvcc} "${root}/bin/nvcc" PARENT_SCOPE)
  if(EXISTS "${root}/lib64")
    return()
  endif()
  message(STATUS "No CUDA 13 toolkit is installed; fetching NVIDIA's wheels ${wheels}")
  find_package(Python REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m pip install --quiet --no-warn-conflicts --disable-pip-version-check
                          --upgrade --target "${folder}" "${wheels}" RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "hotgemm needs nvcc from CUDA 13.0 or later. None is installed, and pip could not fetch "
                        "${wheels}. Install the toolkit, or set CUDACXX to its nvcc.")
  endif()
  # A wheel cannot hold the links that nvcc and CMake expect of a toolkit.
  file(CREATE_LINK libcudart.so.13 "${root}/lib/libcudart.so" SYMBOLIC)
  file(CREATE_LINK lib "${root}/lib64" SYMBOLIC)
endfunction()

if(NOT CMAKE_CUDA_COMPILER AND "$ENV{CUDACXX}" STREQUAL "")
  find_program(hotgemm_nvcc nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDAToolkit_ROOT ENV CUDA_HOME ENV CUDA_PATH
               PATHS /usr/local/cuda PATH_SUFFIXES bin VALIDATOR hotgemm_require_cuda_13 NO_CACHE)
  if(NOT hotgemm_nvcc)
    hotgemm_fetch_nvcc(hotgemm_nvcc)
  endif()
  set(CMAKE_CUDA_COMPILER "${hotgemm_nvcc}" CACHE FILEPATH "The CUDA compiler")
endif()
