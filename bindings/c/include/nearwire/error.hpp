// The exceptions, and the checks that turn a C status into one.
#ifndef NEARWIRE_ERROR_HPP
#define NEARWIRE_ERROR_HPP

#include <cerrno>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <system_error>

#include "../nearwire.h"

namespace nearwire {

// A failed call. code() is the errno of the system call that failed, or else the nearest one.
class Error : public std::system_error {
public:
    Error(nw_status status, int number, const std::string& text, const std::string& reason = "")
        : std::system_error(number, std::generic_category()),
          status_(status),
          texts_(std::make_shared<const Texts>(Texts{text, reason})) {}

    // The address, the call, the cause and the way out.
    const char* what() const noexcept override { return texts_->text.c_str(); }

    nw_status status() const noexcept { return status_; }

    // For NW_REJECTED, the server's own words.
    const std::string& reason() const noexcept { return texts_->reason; }

    // Declaring these makes a move a copy, so what() has its text even after a move.
    Error(const Error&) noexcept = default;
    Error& operator=(const Error&) noexcept = default;

private:
    struct Texts {
        std::string text, reason;
    };

    nw_status status_;
    std::shared_ptr<const Texts> texts_;
};

// The other side closed cleanly.
class Closed : public Error {
    using Error::Error;
};

// The other side died or aborted.
class PeerLost : public Error {
    using Error::Error;
};

// The subscriber fell behind and lost messages. The next receive goes on.
class Lagged : public Error {
public:
    Lagged(int number, const std::string& text, std::uint64_t missed)
        : Error(NW_LAGGED, number, text), missed_(missed) {}

    std::uint64_t missed() const noexcept { return missed_; }

private:
    std::uint64_t missed_;
};

// The timeout passed. Its status is NW_FULL if a call that was not to wait found no room, and
// otherwise NW_TIMED_OUT.
class TimedOut : public Error {
    using Error::Error;
};

namespace detail {

// Throws the exception for a status, with the details of this thread's last failure.
[[noreturn]] inline void raise(nw_status status) {
    const int number = nw_error_errno();
    switch (status) {
    case NW_CLOSED:
        throw Closed(status, number, nw_error_message());
    case NW_PEER_LOST:
        throw PeerLost(status, number, nw_error_message());
    case NW_LAGGED:
        throw Lagged(number, nw_error_message(), nw_error_missed());
    case NW_FULL:
    case NW_TIMED_OUT:
        throw TimedOut(status, number, nw_error_message());
    default:
        throw Error(status, number, nw_error_message(), nw_error_reason());
    }
}

inline void check(nw_status status) {
    if (status != NW_OK) {
        raise(status);
    }
}

// Like check, but gives false in place of throwing TimedOut.
inline bool in_time(nw_status status) {
    if (status == NW_FULL || status == NW_TIMED_OUT) {
        return false;
    }
    check(status);
    return true;
}

// Makes a C call whose last argument points to its result, and gives that result or throws.
template <class Result, class Call, class... Arguments>
Result result(Call call, Arguments... arguments) {
    Result result{};
    check(call(arguments..., &result));
    return result;
}

// Refuses a string with a NUL inside, since C would silently ignore the rest of it.
inline const char* c_str(const std::string& text) {
    if (text.find('\0') != std::string::npos) {
        throw Error(NW_INVALID_ARGUMENT, EINVAL, "nearwire: a string argument holds a NUL");
    }
    return text.c_str();
}

}  // namespace detail

}  // namespace nearwire

#endif
