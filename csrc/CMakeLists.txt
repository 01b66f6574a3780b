find_package(Threads REQUIRED)

# Everything below the C interface, which the native tests link too.
file(GLOB sources CONFIGURE_DEPENDS
    base/*.cpp model/*.cpp state/*.cpp text/*.cpp ops/*.cpp ops/portable/*.cpp graph/*.cpp
    runtime/*.cpp sampling/*.cpp)
add_library(qn_core STATIC ${sources})
target_link_libraries(qn_core PUBLIC qn_options qn_ggml Threads::Threads $<$<PLATFORM_ID:Windows>:ws2_32>)

add_subdirectory(ops/cpu)
if(QN_CUDA)
    file(GLOB runner CONFIGURE_DEPENDS runtime/cuda/*.cpp runtime/cuda/*.cu)
    target_sources(qn_core PRIVATE ${runner})
    target_compile_definitions(qn_core PUBLIC QN_CUDA)
    target_link_libraries(qn_core PUBLIC CUDA::cudart_static)
    add_subdirectory(ops/cuda)
endif()

# The library and its headers lie together, in the build's lib/ and in the package's.
file(GLOB api CONFIGURE_DEPENDS api/*.cpp)
add_library(qwen3next SHARED ${api})
target_link_libraries(qwen3next PRIVATE qn_core)
set(lib ${PROJECT_BINARY_DIR}/lib)
set_target_properties(qwen3next PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY $<1:${lib}>
    RUNTIME_OUTPUT_DIRECTORY $<1:${lib}>
    WINDOWS_EXPORT_ALL_SYMBOLS ON
    INSTALL_RPATH "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/../../llama_cpp/lib")
foreach(header qwen3next.h qwen3next_delta.h)
    configure_file(include/${header} ${lib}/${header} COPYONLY)
    install(FILES include/${header} DESTINATION qwen3next_ggml/lib)
endforeach()
install(TARGETS qwen3next LIBRARY DESTINATION qwen3next_ggml/lib RUNTIME DESTINATION qwen3next_ggml/lib)
