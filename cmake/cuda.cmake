# CUDA for compute capability 8.0 and up.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # Code for 8.0 runs on every 8.x card; the driver compiles 9.0's PTX for newer ones.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
target_compile_options(qn_options INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")
