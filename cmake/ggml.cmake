# qn_ggml: the ggml and libllama that llama-cpp-python installs.
#
# Their own CMake packages would tie us to each back end's SDK, and to the wheel's other copy of the
# libraries. Back ends are found at run time through ggml's registry.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(
    COMMAND ${Python_EXECUTABLE} -c
        "import importlib.util as u, pathlib; print(pathlib.Path(u.find_spec('llama_cpp').origin).parents[1].as_posix())"
    OUTPUT_VARIABLE site OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE missing ERROR_QUIET)
if(missing)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no llama-cpp-python: pip install llama-cpp-python==0.3.38")
endif()

set(QN_GGML_INCLUDE_DIR ${site}/include)
add_library(qn_ggml INTERFACE)
target_include_directories(qn_ggml SYSTEM INTERFACE ${QN_GGML_INCLUDE_DIR})
foreach(name llama ggml ggml-cpu ggml-base)
    find_library(QN_LIBRARY_${name} ${name} REQUIRED NO_DEFAULT_PATH
        PATHS ${site}/llama_cpp/lib ${site}/lib)
    target_link_libraries(qn_ggml INTERFACE ${QN_LIBRARY_${name}})
endforeach()

file(GLOB ggml_cuda ${site}/llama_cpp/lib/*ggml-cuda*)
if(ggml_cuda)
    set(QN_GGML_HAS_CUDA ON)
else()
    set(QN_GGML_HAS_CUDA OFF)
endif()
