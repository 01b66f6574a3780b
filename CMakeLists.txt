cmake_minimum_required(VERSION 3.24)
project(qwen3next LANGUAGES C CXX)

option(QN_TESTS "Build the native tests and benchmarks" OFF)
option(QN_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/options.cmake)
include(cmake/ggml.cmake)
option(QN_CUDA "Build the tuned CUDA kernels" ${QN_GGML_HAS_CUDA})
if(QN_CUDA)
    include(cmake/cuda.cmake)
endif()

add_subdirectory(csrc)

if(QN_TESTS)
    enable_testing()
    add_subdirectory(tests/native)
endif()
