# With HOTGEMM_TWIN_BINDING set to this library, the Python tests run the binding and the kernels without a GPU.
add_library(hotgemm_torch_twin SHARED backend.cpp)
target_link_libraries(hotgemm_torch_twin PRIVATE hotgemm_torch_operators hotgemm_twin)
