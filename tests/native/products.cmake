# The tests and the benchmark of the matrix products, which read sample weights that ggml made.
set(QN_PRODUCT_SAMPLES ${CMAKE_CURRENT_BINARY_DIR}/product_samples.bin CACHE FILEPATH
    "When cross-compiling, what the target product_samples of a native build wrote")

find_package(Threads REQUIRED)
add_executable(bench_products bench_products.cpp)
target_link_libraries(bench_products PRIVATE qn_cpu_kernels Threads::Threads)
target_sources(kernel_tests PRIVATE test_products.cpp test_sharing.cpp)
target_link_libraries(kernel_tests PRIVATE Threads::Threads)
set_source_files_properties(test_products.cpp bench_products.cpp PROPERTIES
    COMPILE_DEFINITIONS QN_PRODUCT_SAMPLES="${QN_PRODUCT_SAMPLES}")

if(NOT CMAKE_CROSSCOMPILING)
    add_executable(write_product_samples
        write_product_samples.cpp ${PROJECT_SOURCE_DIR}/csrc/ops/cpu/products/codebooks.cpp)
    target_link_libraries(write_product_samples PRIVATE qn_options qn_ggml)
    add_custom_command(OUTPUT ${QN_PRODUCT_SAMPLES} DEPENDS write_product_samples
        COMMAND write_product_samples ${QN_PRODUCT_SAMPLES})
    add_custom_target(product_samples DEPENDS ${QN_PRODUCT_SAMPLES})
    add_dependencies(kernel_tests product_samples)
    add_dependencies(bench_products product_samples)

    add_executable(product_op_tests
        test_bulk_copy.cpp test_expert_cache.cpp test_placement.cpp test_product_ops.cpp)
    target_link_libraries(product_op_tests PRIVATE qn_harness qn_core)
    add_test(NAME product_ops COMMAND product_op_tests)
endif()
