/* Compiles to the name of the Rust target that goes with this compiler. See rust_target.cmake. */
#include <stdio.h>

#if defined(__x86_64__)
#define PROCESSOR "x86_64"
#elif defined(__aarch64__) && defined(__AARCH64EL__)
#define PROCESSOR "aarch64"
#elif defined(__riscv)
#define PROCESSOR "riscv64gc"
#elif defined(__powerpc64__) && defined(__LITTLE_ENDIAN__)
#define PROCESSOR "powerpc64le"
#else
#error "an unknown processor"
#endif

/* musl defines no macro of its own. */
#if defined(__UCLIBC__) || defined(__BIONIC__)
#error "an unknown C library"
#elif defined(__GLIBC__)
#define LIBRARY "gnu"
#else
#define LIBRARY "musl"
#endif

extern const char rust_target[];
const char rust_target[] = "rust-target=" PROCESSOR "-unknown-linux-" LIBRARY;
