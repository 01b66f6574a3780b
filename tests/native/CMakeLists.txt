# Tests of the kernels alone, for what Python cannot reach: other processors and the sanitizers.
add_library(qn_harness STATIC harness.cpp)
target_link_libraries(qn_harness PUBLIC qn_cpu_kernels)

# Links no ggml, so that tools/test-neon can cross-compile it.
add_executable(kernel_tests
    test_attention.cpp
    test_delta.cpp
    test_simd.cpp)
qn_isa_sources(kernel_tests simd_probe.cpp)
target_link_libraries(kernel_tests PRIVATE qn_harness)
add_test(NAME kernels COMMAND kernel_tests)

include(products.cmake)

foreach(isa ${QN_ISAS} avxvnni)
    if(TARGET qn_cpu_kernels_${isa} AND NOT MSVC AND NOT isa STREQUAL "scalar")
        add_test(NAME isolated_kernels_${isa} COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DISA=${isa}
            "-DOBJECTS=$<TARGET_OBJECTS:qn_cpu_kernels_${isa}>"
            -P ${CMAKE_CURRENT_SOURCE_DIR}/isolated_kernels.cmake)
    endif()
endforeach()
add_subdirectory(cuda)
