# Lets FetchContent and `cmake -S .` take the repository itself.
cmake_minimum_required(VERSION 3.20)
project(nearwire-repository LANGUAGES C)
if(NEARWIRE_TESTS)
    enable_testing()
endif()
add_subdirectory(bindings/c)
