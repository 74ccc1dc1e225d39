// Tells a destructor whether the program is failing: unwinding, or exiting with an error.
#ifndef NEARWIRE_FAILURE_HPP
#define NEARWIRE_FAILURE_HPP

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>

#include "handle.hpp"

namespace nearwire::detail {

inline std::atomic<bool> exits_with_error{false};

#ifdef __GLIBC__
// Sets exits_with_error before static objects are destroyed. Only an on_exit handler is told the
// exit status, and exit runs handlers and static destructors in the reverse order of their
// registration, so the handler must be the very last to be registered. The first thing that exit
// does is to destroy the calling thread's thread_local objects, so this one registers it then.
struct ExitWatch {
    ~ExitWatch() {
        // Only on the main thread does this mean that the process is exiting.
        if (syscall(SYS_gettid) == getpid()) {
            on_exit([](int status, void*) { exits_with_error = status != 0; }, nullptr);
        }
    }

    static bool start() noexcept {
        static thread_local const ExitWatch watch;
        return true;
    }
};

inline const bool watches_exit = ExitWatch::start();
#endif

// Remembers how many exceptions were in flight when an object was made, and whether a failing exit
// had begun. Only a failure that starts later counts against the object. So a destructor or an exit
// handler can still make a sender, use it and close it cleanly.
class Unwinding {
public:
    // Assumes that nothing is failing. Unlike now(), it costs no call into the C++ runtime.
    Unwinding() noexcept = default;

    static Unwinding now() noexcept { return {std::uncaught_exceptions(), exits_with_error}; }

    // The record for an object that is moved to. An exception that has been caught since is
    // forgotten, or else it would hide a new one.
    Unwinding moved() const noexcept {
        if (count_ == 0) {
            return *this;
        }
        const int still_in_flight = std::min(count_on_this_thread(), std::uncaught_exceptions());
        return {still_in_flight, was_exiting_};
    }

    bool has_failed() const noexcept {
        const bool has_new_exception = std::uncaught_exceptions() > count_on_this_thread();
        return has_new_exception || (exits_with_error && !was_exiting_);
    }

private:
    Unwinding(int count, bool was_exiting) noexcept
        : count_(count), was_exiting_(was_exiting), thread_(this_thread()) {}

    // The address of a thread_local identifies the thread.
    static const void* this_thread() noexcept {
        static thread_local const char mark = 0;
        return &mark;
    }

    // Each thread has its own exceptions, so a count that another thread took does not apply.
    int count_on_this_thread() const noexcept {
        return count_ != 0 && thread_ == this_thread() ? count_ : 0;
    }

    int count_ = 0;
    bool was_exiting_ = false;
    const void* thread_ = nullptr;
};

// A handle that is freed in another way when a failure destroys it: a sender aborts, and a job goes
// back to its queue. `Policy::applies` says whether a handle needs that, and `Policy::fail` does
// it.
template <class Raw, auto Free, class Policy>
class FailingHandle : public Handle<Raw, Free> {
    using Base = Handle<Raw, Free>;

public:
    FailingHandle() noexcept { note_unwinding(); }
    explicit FailingHandle(Raw* raw) noexcept : Base(raw) { note_unwinding(); }

    FailingHandle(FailingHandle&& other) noexcept
        : Base(other.release()), unwinding_(other.unwinding_.moved()) {}

    ~FailingHandle() { fail_if_unwinding(); }

    FailingHandle& operator=(FailingHandle&& other) noexcept {
        if (this != &other) {
            fail_if_unwinding();
            unwinding_ = other.unwinding_.moved();
            Base::operator=(Base(other.release()));
        }
        return *this;
    }

private:
    void note_unwinding() noexcept {
        if (Policy::applies(this->get())) {
            unwinding_ = Unwinding::now();
        }
    }

    void fail_if_unwinding() noexcept {
        if (this->get() != nullptr && Policy::applies(this->get()) && unwinding_.has_failed()) {
            Policy::fail(this->release());
        }
    }

    Unwinding unwinding_;
};

}  // namespace nearwire::detail

#endif
