// Tells a destructor whether the program is failing: unwinding, or exiting with an error.
#ifndef NEARWIRE_FAILURE_HPP
#define NEARWIRE_FAILURE_HPP

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>

#include "basics.hpp"

namespace nearwire::detail {

inline std::atomic<bool> exits_with_error{false};

#ifdef __GLIBC__
// Static objects are destroyed by exit(3) just as by exit(0), and only an on_exit handler is told
// the status. To run before them it must be registered after them all. So that is done when exit
// has begun: its first step is to destroy the calling thread's thread_local objects.
struct ExitWatch {
    ~ExitWatch() {
        // Any other thread may merely be ending.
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

// The exceptions that were in flight when an object was made, and whether a failing exit had begun.
// They are no failure of its own, so a destructor or an exit handler can still send a last word, or
// finish a job, with an object that it makes itself.
class Unwinding {
public:
    // None, without the cost of asking.
    Unwinding() noexcept = default;

    static Unwinding now() noexcept { return {std::uncaught_exceptions(), exits_with_error}; }

    // For the object that this one's is moved to. Exceptions that have been caught no longer count.
    Unwinding moved() const noexcept {
        return count_ == 0 ? *this
                           : Unwinding(std::min(here(), std::uncaught_exceptions()), was_exiting_);
    }

    bool has_failed() const noexcept {
        return std::uncaught_exceptions() > here() || (exits_with_error && !was_exiting_);
    }

private:
    Unwinding(int count, bool was_exiting) noexcept
        : count_(count), was_exiting_(was_exiting), thread_(this_thread()) {}

    static const void* this_thread() noexcept {
        static thread_local const char mark = 0;
        return &mark;
    }

    // Each thread has its own exceptions.
    int here() const noexcept { return count_ != 0 && thread_ == this_thread() ? count_ : 0; }

    int count_ = 0;
    bool was_exiting_ = false;
    const void* thread_ = nullptr;
};

// A handle of which a failure must not look like a success. `Policy::is_at_stake` says whether that
// holds for this one, and `Policy::fail` frees it so that the failure shows.
template <class Raw, auto Free, class Policy>
class FailingHandle : public Handle<Raw, Free> {
    using Base = Handle<Raw, Free>;

public:
    FailingHandle() noexcept { start(); }
    explicit FailingHandle(Raw* raw) noexcept : Base(raw) { start(); }

    FailingHandle(FailingHandle&& other) noexcept
        : Base(other.release()), unwinding_(other.unwinding_.moved()) {}

    ~FailingHandle() { fail_if_failing(); }

    FailingHandle& operator=(FailingHandle&& other) noexcept {
        if (this != &other) {
            fail_if_failing();
            unwinding_ = other.unwinding_.moved();
            Base::operator=(Base(other.release()));
        }
        return *this;
    }

private:
    void start() noexcept {
        if (Policy::is_at_stake(this->get())) {
            unwinding_ = Unwinding::now();
        }
    }

    void fail_if_failing() noexcept {
        if (this->get() != nullptr && Policy::is_at_stake(this->get()) && unwinding_.has_failed()) {
            Policy::fail(this->release());
        }
    }

    Unwinding unwinding_;
};

}  // namespace nearwire::detail

#endif
