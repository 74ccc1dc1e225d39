# Makes Cargo build for the machine that CMake's C compiler builds for. It sets cargo_target,
# cargo_options and cargo_environment, which are empty for a plain build for this machine.

set(NEARWIRE_RUST_TARGET "" CACHE STRING "Rust's target, if not the one that the C compiler implies")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_SIZEOF_VOID_P EQUAL 8)
    message(FATAL_ERROR "Nearwire runs only on 64-bit Linux, and this toolchain builds for "
        "${CMAKE_SYSTEM_NAME} with pointers of ${CMAKE_SIZEOF_VOID_P} bytes.")
endif()

# Asks the compiler itself, since neither its name nor a toolchain file has to say which C library
# it uses.
function(nearwire_find_rust_target result)
    set(probe "${CMAKE_CURRENT_BINARY_DIR}/rust_target")
    set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
    # With link-time optimisation, the object file would not have the name as plain text.
    string(APPEND CMAKE_C_FLAGS " -fno-lto")
    try_compile(compiles "${probe}" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/rust_target.c"
        COPY_FILE "${probe}.a" OUTPUT_VARIABLE output)
    if(NOT compiles)
        message(FATAL_ERROR "${output}\nCannot tell which Rust target goes with ${CMAKE_C_COMPILER}. "
            "Choose one of `rustc --print target-list`, and give it as -DNEARWIRE_RUST_TARGET=NAME.")
    endif()
    file(STRINGS "${probe}.a" found REGEX "rust-target=")
    string(REGEX MATCH "rust-target=([a-z0-9_-]+)" found "${found}")
    set(${result} "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()

# Gives one program that runs the C compiler with the flags that follow, since Cargo takes no more.
function(nearwire_compiler_with_flags result name)
    set(program "${CMAKE_C_COMPILER}")
    if(ARGN)
        set(script "#!/bin/sh\nexec")
        foreach(word IN LISTS program ARGN)
            string(REPLACE "'" "'\\''" word "${word}")
            string(APPEND script " '${word}'")
        endforeach()
        # Other flags give another name, from which Cargo sees that it must compile again.
        string(MD5 hash "${script}")
        set(program "${CMAKE_CURRENT_BINARY_DIR}/${name}-${hash}")
        file(WRITE "${program}" "${script} \"$@\"\n")
        file(CHMOD "${program}" PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
    endif()
    set(${result} "${program}" PARENT_SCOPE)
endfunction()

# The variables that make Cargo compile the C code of its dependencies, and link, as CMake would.
function(nearwire_cargo_environment result target)
    separate_arguments(flags UNIX_COMMAND "${CMAKE_C_COMPILER_ARG1} ${CMAKE_C_FLAGS}")
    separate_arguments(link_flags UNIX_COMMAND "${CMAKE_SHARED_LINKER_FLAGS}")
    # These are meant for the project's own code, and would break that of others.
    set(own_flags "^-(W[^alp]|Wall|Wp[^,]|pedantic|std=|flto|fsanitize)")
    list(FILTER flags EXCLUDE REGEX "${own_flags}")
    list(FILTER link_flags EXCLUDE REGEX "${own_flags}")
    if(CMAKE_C_COMPILER_TARGET AND CMAKE_C_COMPILE_OPTIONS_TARGET)
        list(APPEND flags ${CMAKE_C_COMPILE_OPTIONS_TARGET}${CMAKE_C_COMPILER_TARGET})
    endif()
    if(CMAKE_C_COMPILER_EXTERNAL_TOOLCHAIN AND CMAKE_C_COMPILE_OPTIONS_EXTERNAL_TOOLCHAIN)
        list(APPEND flags
            ${CMAKE_C_COMPILE_OPTIONS_EXTERNAL_TOOLCHAIN}${CMAKE_C_COMPILER_EXTERNAL_TOOLCHAIN})
    endif()
    if(CMAKE_SYSROOT)
        list(APPEND flags "--sysroot=${CMAKE_SYSROOT}")
    endif()
    nearwire_compiler_with_flags(compiler cc ${flags})
    nearwire_compiler_with_flags(linker link ${flags} ${link_flags})

    string(MAKE_C_IDENTIFIER "${target}" name)
    string(TOUPPER "CARGO_TARGET_${name}" prefix)
    set(variables "CC_${name}=${compiler}" "AR_${name}=${CMAKE_AR}" "${prefix}_LINKER=${linker}")
    if(target MATCHES "musl")
        # Otherwise Rust builds no shared library for musl. RUSTFLAGS overrides the target's flags.
        set(dynamic "-C target-feature=-crt-static")
        if(DEFINED ENV{RUSTFLAGS})
            list(APPEND variables "RUSTFLAGS=$ENV{RUSTFLAGS} ${dynamic}")
        else()
            list(APPEND variables "${prefix}_RUSTFLAGS=${dynamic}")
        endif()
    endif()
    set(${result} "${variables}" PARENT_SCOPE)
endfunction()

execute_process(COMMAND "${NEARWIRE_CARGO}" -vV OUTPUT_VARIABLE cargo_host)
string(REGEX MATCH "host: ([^\n]+)" cargo_host "${cargo_host}")
set(cargo_host "${CMAKE_MATCH_1}")
set(cargo_target "${NEARWIRE_RUST_TARGET}")
if(NOT cargo_target)
    nearwire_find_rust_target(cargo_target)
    # A distribution's own Rust may have another word in place of "unknown".
    string(REPLACE "-unknown-" "-[a-z]+-" like_target "^${cargo_target}$")
    if(cargo_host MATCHES "${like_target}")
        set(cargo_target "${cargo_host}")
    endif()
endif()

if(CMAKE_CROSSCOMPILING OR CMAKE_TOOLCHAIN_FILE OR CMAKE_SYSROOT
        OR NOT cargo_target STREQUAL cargo_host OR cargo_target MATCHES "musl")
    message(STATUS "Nearwire is built for ${cargo_target}")
    set(cargo_options --target "${cargo_target}")
    nearwire_cargo_environment(cargo_environment "${cargo_target}")
else()
    set(cargo_target "")
    set(cargo_options "")
    set(cargo_environment "")
endif()
