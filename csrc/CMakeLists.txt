# Everything below the C interface, which the native tests link too.
add_library(qn_core STATIC)
target_link_libraries(qn_core PUBLIC qn_options qn_ggml)

add_subdirectory(ops/cpu)
if(QN_CUDA)
    target_compile_definitions(qn_core PUBLIC QN_CUDA)
    target_link_libraries(qn_core PUBLIC CUDA::cudart_static)
    add_subdirectory(ops/cuda)
endif()
