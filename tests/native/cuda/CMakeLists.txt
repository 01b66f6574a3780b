# The CUDA kernels' checks and benchmarks. They need neither ggml's CUDA back end nor, on the
# emulator, CUDA.
set(kernels ${PROJECT_SOURCE_DIR}/csrc/ops/cuda)

if(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64"
        AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12
        AND NOT QN_SANITIZE)
    add_library(qn_emulated_harness OBJECT harness.cpp emulator/emulator.cpp ${kernels}/launch.cpp)
    target_include_directories(qn_emulated_harness PUBLIC emulator .)
    target_link_libraries(qn_emulated_harness PUBLIC qn_options qn_ggml)
    target_compile_definitions(qn_emulated_harness PUBLIC QN_EMULATED)
    target_compile_options(qn_emulated_harness PUBLIC -O2 -mavx2 -mfma -mf16c -fno-strict-aliasing
        -Wno-unknown-pragmas -Wno-maybe-uninitialized -fsanitize=alignment -fno-sanitize-recover=all)
    target_link_options(qn_emulated_harness PUBLIC -fsanitize=alignment)
endif()

if(QN_CUDA)
    add_library(qn_gpu_harness OBJECT EXCLUDE_FROM_ALL harness.cpp)
    target_include_directories(qn_gpu_harness PUBLIC .)
    target_link_libraries(qn_gpu_harness PUBLIC qn_core)
endif()

# qn_cuda_test(NAME TESTS files... KERNELS files... HOPPER_KERNELS files...) makes emulated_NAME,
# which ctest runs, and gpu_NAME, which is built on request.
# The kernels, relative to csrc/ops/cuda, are those that the emulator needs.
function(qn_cuda_test name)
    cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "TESTS;KERNELS;HOPPER_KERNELS")
    list(TRANSFORM arg_TESTS PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
    list(TRANSFORM arg_KERNELS PREPEND ${kernels}/)
    list(TRANSFORM arg_HOPPER_KERNELS PREPEND ${kernels}/)
    if(TARGET qn_emulated_harness)
        add_executable(emulated_${name})
        foreach(source IN LISTS arg_TESTS arg_KERNELS arg_HOPPER_KERNELS)
            # A source has one language in a directory, so the host compiler gets it by inclusion.
            file(RELATIVE_PATH wrapper ${PROJECT_SOURCE_DIR} ${source}.cpp)
            file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"${source}\"\n")
            target_sources(emulated_${name} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${wrapper})
        endforeach()
        target_link_libraries(emulated_${name} PRIVATE qn_emulated_harness)
        add_test(NAME emulated_${name} COMMAND emulated_${name})
        if(arg_HOPPER_KERNELS)
            add_test(NAME emulated_${name}_baseline COMMAND emulated_${name})
            set_tests_properties(emulated_${name}_baseline PROPERTIES
                ENVIRONMENT QWEN3NEXT_CUDA_BASELINE=1)
        endif()
    endif()
    if(QN_CUDA)
        add_executable(gpu_${name} EXCLUDE_FROM_ALL ${arg_TESTS})
        target_link_libraries(gpu_${name} PRIVATE qn_gpu_harness)
    endif()
endfunction()

qn_cuda_test(ptx TESTS ptx_test.cu)
qn_cuda_test(sampling TESTS sampling_test.cpp
    KERNELS sampling/candidates.cu sampling/tail.cu ../../sampling/adjustments.cpp
        ../../sampling/draw.cpp ../../sampling/row.cpp ../../sampling/summary.cpp)
qn_cuda_test(delta TESTS delta_test.cpp
    KERNELS delta/step.cu delta/chunks.cpp delta/prepare.cu delta/scan.cu delta/finish.cu
        delta/short_spans.cu delta/commit.cu
    HOPPER_KERNELS delta/step_hopper.cu)
qn_cuda_test(rows TESTS rows_test.cpp KERNELS rows/rows.cu)
qn_cuda_test(attention TESTS attention_test.cpp
    KERNELS attention/attention.cpp attention/decode.cu attention/first_page.cu
        attention/gather.cu attention/merge.cu attention/prefill.cu attention/rope.cu
    HOPPER_KERNELS attention/prefill_hopper.cu)
if(TARGET emulated_attention)  # enough multiprocessors to spare some
    add_test(NAME emulated_first_page_132 COMMAND emulated_attention "first page")
    set_tests_properties(emulated_first_page_132 PROPERTIES ENVIRONMENT EMULATED_SMS=132)
endif()
qn_cuda_test(products
    TESTS products_bench.cpp products_test.cpp program_bench.cpp program_test.cpp
        layer_stack.cpp random_matrix.cpp
    KERNELS counters.cpp delta/step.cu delta/short_spans.cu delta/commit.cu
        program/kernel.cu program/partition.cpp program/program.cpp program/resources.cpp
        products/matrix/plan.cpp products/matrix/kernel.cu products/matrix/long.cu
        products/choice.cu products/convert.cu products/parts.cu products/matrix/dispatch.cu
        products/matrix/experts.cpp products/vector/experts_down.cu
        products/vector/experts_up.cu products/vector/project.cu products/weights.cu
        products/products.cpp products/swiglu.cu products/vector/plan.cpp
        products/slab/plan.cpp products/slab/kernel.cu
    HOPPER_KERNELS delta/step_hopper.cu
        products/matrix/experts_narrow_hopper.cu
        products/matrix/experts_wide_hopper.cu
        products/matrix/kernel_hopper.cu
        products/matrix/long_hopper.cu)

# Programs divide their work by the GPU: an RTX 3060, 3090, 4090 and 5090.
function(qn_program_test n_sms baseline checks)
    if(TARGET emulated_products)
        set(name emulated_programs_${baseline}_${n_sms})
        add_test(NAME ${name} COMMAND emulated_products "programs: ${checks}")
        set_tests_properties(${name} PROPERTIES
            ENVIRONMENT "EMULATED_SMS=${n_sms};QWEN3NEXT_CUDA_BASELINE=${baseline}")
    endif()
endfunction()
qn_program_test(28 1 "any number")
qn_program_test(82 1 "any number")
qn_program_test(128 1 "any number")
qn_program_test(170 rtx50 "any number")
qn_program_test(12 rtx50 "wide")
