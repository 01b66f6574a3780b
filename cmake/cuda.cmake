# CUDA for compute capability 8.0 and up. Turns QN_CUDA off if only older GPUs are asked for.
if(DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(wanted ${CMAKE_CUDA_ARCHITECTURES})
elseif(NOT "$ENV{CUDAARCHS}" STREQUAL "")
    set(wanted $ENV{CUDAARCHS})
else()
    set(wanted native)
endif()
set(CMAKE_CUDA_ARCHITECTURES 80)  # for CMake's test of the compiler
enable_language(CUDA)

if(wanted STREQUAL "native" AND CMAKE_CUDA_ARCHITECTURES_NATIVE MATCHES "^[0-9]")
    set(wanted ${CMAKE_CUDA_ARCHITECTURES_NATIVE})
elseif(wanted MATCHES "^(native|all|all-major)$")
    # Code for 8.0 runs on every 8.x card; the driver compiles 9.0's PTX for any that have none.
    set(wanted 80-real 90)
    if(CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.8)
        list(APPEND wanted 120-real)
    endif()
endif()

set(CMAKE_CUDA_ARCHITECTURES "")
foreach(architecture IN LISTS wanted)
    if(architecture MATCHES "^[1-7][0-9]($|[^0-9])")
        message(WARNING "The tuned CUDA kernels need compute capability 8.0, so GPUs of "
            "architecture ${architecture} will run the portable tier.")
    else()
        list(APPEND CMAKE_CUDA_ARCHITECTURES ${architecture})
    endif()
endforeach()
if(NOT CMAKE_CUDA_ARCHITECTURES)
    set(QN_CUDA OFF)
    return()
endif()
message(STATUS "Tuned CUDA kernels for: ${CMAKE_CUDA_ARCHITECTURES}")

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
