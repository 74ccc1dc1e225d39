find_package(GTest REQUIRED)
find_package(Threads REQUIRED)
find_program(VALGRIND valgrind REQUIRED)

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
# Otherwise the headers would count as the system's, whose warnings are hidden.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)
add_compile_options(-g -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror)
set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)

# Each suite runs twice: under the sanitizers with the shared library, and under valgrind with the
# static one.
function(add_suite name)
    add_executable(${name}_plain ${ARGN})
    target_link_libraries(${name}_plain nearwire::static)
    add_test(NAME ${name}_valgrind COMMAND ${VALGRIND} --quiet --error-exitcode=99 --fair-sched=yes
        --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite
        $<TARGET_FILE:${name}_plain>)

    add_executable(${name}_sanitized ${ARGN})
    target_link_libraries(${name}_sanitized nearwire::nearwire)
    target_compile_options(${name}_sanitized PRIVATE ${sanitizers})
    target_link_options(${name}_sanitized PRIVATE ${sanitizers})
    set_target_properties(${name}_sanitized PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    add_test(NAME ${name}_sanitizers COMMAND ${name}_sanitized)
    set_tests_properties(${name}_valgrind ${name}_sanitizers PROPERTIES TIMEOUT 600)
endfunction()

add_suite(c api.c)
add_suite(cpp data.cpp failures.cpp handles.cpp streams.cpp)
foreach(kind plain sanitized)
    target_link_libraries(cpp_${kind} GTest::gtest_main Threads::Threads)
endforeach()

# Programs that the tests across languages, and the benchmark, run.
function(add_program name source)
    add_executable(${name} ${source})
    target_compile_options(${name} PRIVATE -O2)
    target_link_libraries(${name} nearwire::nearwire)
endfunction()

add_program(camera ../examples/camera.cpp)
add_program(peer_c "${workspace}/tests/languages/peer.c")
add_program(peer_cpp "${workspace}/tests/languages/peer.cpp")
add_program(round_trips "${workspace}/peers/cpp/round_trips.cpp")
