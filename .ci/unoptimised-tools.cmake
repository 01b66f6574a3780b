# Included in llama.cpp's build. Optimising what only its tools use would take minutes, and the tests
# need none of their speed.
foreach(target llama-common mtmd cpp-httplib)
    cmake_language(EVAL CODE "cmake_language(DEFER CALL target_compile_options ${target} PRIVATE -O0)")
endforeach()
