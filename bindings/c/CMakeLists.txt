cmake_minimum_required(VERSION 3.20)

get_filename_component(workspace "${CMAKE_CURRENT_SOURCE_DIR}/../.." ABSOLUTE)
file(STRINGS "${workspace}/Cargo.toml" version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9.]+" version "${version}")
project(nearwire VERSION ${version} LANGUAGES C)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

option(NEARWIRE_TESTS "Build Nearwire's tests, which need GoogleTest and valgrind" OFF)
set(NEARWIRE_CARGO_TARGET_DIR "${CMAKE_CURRENT_BINARY_DIR}/cargo" CACHE PATH "Where Cargo builds")
find_program(NEARWIRE_CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin")
if(NOT NEARWIRE_CARGO)
    message(FATAL_ERROR "Building Nearwire needs Rust 1.89 or later: https://rustup.rs")
endif()

include(cmake/rust_target.cmake)

# build.rs gives the library this name.
set(soname libnearwire.so.0)
set(shared_file libnearwire.so.${PROJECT_VERSION})
set(system_libraries pthread dl m rt)
set(built "${NEARWIRE_CARGO_TARGET_DIR}/${cargo_target}/release/libnearwire_c")
set(lib "${CMAKE_CURRENT_BINARY_DIR}/lib")

# Cargo knows what is out of date, so it runs every time. Its build is always an optimised one.
add_custom_target(nearwire_cargo ALL
    COMMAND ${CMAKE_COMMAND} -E env ${cargo_environment}
        "${NEARWIRE_CARGO}" build --release --locked --package nearwire-c ${cargo_options}
        --manifest-path "${workspace}/Cargo.toml" --target-dir "${NEARWIRE_CARGO_TARGET_DIR}"
    COMMAND ${CMAKE_COMMAND} -E make_directory "${lib}"
    COMMAND ${CMAKE_COMMAND} -E copy_if_different "${built}.so" "${lib}/${shared_file}"
    COMMAND ${CMAKE_COMMAND} -E copy_if_different "${built}.a" "${lib}/libnearwire.a"
    COMMAND ${CMAKE_COMMAND} -E create_symlink ${shared_file} "${lib}/${soname}"
    COMMAND ${CMAKE_COMMAND} -E create_symlink ${soname} "${lib}/libnearwire.so"
    BYPRODUCTS "${lib}/${shared_file}" "${lib}/libnearwire.a"
    USES_TERMINAL VERBATIM)

set(nearwire_lib_dir "${lib}")
set(nearwire_include_dir "${CMAKE_CURRENT_SOURCE_DIR}/include")
set(nearwire_scope GLOBAL)
configure_file(cmake/targets.cmake.in nearwireTargets.cmake @ONLY)
include("${CMAKE_CURRENT_BINARY_DIR}/nearwireTargets.cmake")
add_dependencies(nearwire::nearwire nearwire_cargo)
add_dependencies(nearwire::static nearwire_cargo)

# The installed files find each other by relative paths, so a prefix can be chosen late, or moved.
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/nearwire")
file(RELATIVE_PATH lib_to_include "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
list(TRANSFORM system_libraries PREPEND -l OUTPUT_VARIABLE system_flags)
list(JOIN system_flags " " system_flags)
configure_file(cmake/config.cmake.in nearwireConfig.cmake @ONLY)
configure_file(cmake/nearwire.pc.in nearwire.pc @ONLY)
write_basic_package_version_file(nearwireConfigVersion.cmake COMPATIBILITY SameMajorVersion)

install(DIRECTORY include/ TYPE INCLUDE)
install(DIRECTORY "${lib}/" TYPE LIB)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/nearwire.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
foreach(part Config ConfigVersion Targets)
    install(FILES "${CMAKE_CURRENT_BINARY_DIR}/nearwire${part}.cmake" DESTINATION "${package_dir}")
endforeach()

if(NEARWIRE_TESTS)
    enable_language(CXX)
    enable_testing()
    add_subdirectory(tests)
endif()
