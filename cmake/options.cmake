# qn_options: the compiler settings of every target of ours.
add_library(qn_options INTERFACE)
target_include_directories(qn_options INTERFACE
    ${CMAKE_CURRENT_LIST_DIR}/../csrc ${CMAKE_CURRENT_LIST_DIR}/../csrc/include)

# A compiler newer than ours may warn of more, which must not stop a user's installation.
if(NOT SKBUILD AND NOT DEFINED CMAKE_COMPILE_WARNING_AS_ERROR)
    set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
endif()

if(MSVC)
    target_compile_options(qn_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:/W3;/utf-8>")
    target_compile_definitions(qn_options INTERFACE NOMINMAX _CRT_SECURE_NO_WARNINGS)
else()
    target_compile_options(qn_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
endif()

if(QN_SANITIZE)
    set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
    # Fully unrolled kernels take minutes to instrument.
    target_compile_options(qn_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1>")
    target_compile_definitions(qn_options INTERFACE QN_SANITIZE)
    target_link_options(qn_options INTERFACE ${sanitizers})
endif()
