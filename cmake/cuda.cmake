# CUDA for compute capability 8.0 and up.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    # Code for 8.0 runs on every 8.x card; the driver compiles 9.0's PTX for newer ones.
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.1 REQUIRED)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
target_compile_options(qn_options INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>")

# Adds sources that use wgmma. It exists on sm_90a alone, which no other architecture implies, so they
# are compiled for that whatever CMAKE_CUDA_ARCHITECTURES says, and launched only on such a GPU.
function(qn_hopper_sources target)
    if(NOT TARGET ${target}_hopper)
        add_library(${target}_hopper OBJECT EXCLUDE_FROM_ALL)
        set_target_properties(${target}_hopper PROPERTIES CUDA_ARCHITECTURES OFF)
        target_compile_options(${target}_hopper PRIVATE -gencode=arch=compute_90a,code=sm_90a)
        target_link_libraries(${target}_hopper PRIVATE qn_options qn_ggml)
        target_sources(${target} PRIVATE $<TARGET_OBJECTS:${target}_hopper>)
    endif()
    target_sources(${target}_hopper PRIVATE ${ARGN})
endfunction()
