// What every call takes or throws: errors, timeouts and bytes.
#ifndef NEARWIRE_BASICS_HPP
#define NEARWIRE_BASICS_HPP

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <system_error>
#include <type_traits>
#include <utility>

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

    // Never moved from, so that what() always has its text.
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

// The timeout passed: NW_TIMED_OUT, or with no time to wait for room, NW_FULL.
class TimedOut : public Error {
    using Error::Error;
};

// Any std::chrono duration. By default there is no limit, and one that is negative has passed.
class Timeout {
public:
    constexpr Timeout() noexcept = default;

    template <class Rep, class Period>
    constexpr Timeout(std::chrono::duration<Rep, Period> length) noexcept {
        // The longest durations would overflow as whole nanoseconds.
        const double exact = std::chrono::duration<double, std::nano>(length).count();
        if (exact < 9e18) {
            nanoseconds_ = exact > 0 ? static_cast<std::int64_t>(exact) : 0;
        }
    }

    constexpr std::int64_t nanoseconds() const noexcept { return nanoseconds_; }

private:
    std::int64_t nanoseconds_ = NW_FOREVER;
};

inline constexpr Timeout forever{};
inline constexpr Timeout at_once{std::chrono::nanoseconds(0)};

namespace detail {

// A pointer or a view would arrive as an address.
template <class T, class = void>
inline constexpr bool is_plain = std::is_trivially_copyable_v<T> && !std::is_pointer_v<T>;
template <class T>
inline constexpr bool is_plain<T, std::void_t<typename T::traits_type>> = false;

}  // namespace detail

// Bytes to send: a pointer and a size, a C string, or anything with data() and size().
class Bytes {
public:
    constexpr Bytes(const void* data, std::size_t size) noexcept : data_(data), size_(size) {}

    Bytes(const char* text) noexcept : Bytes(text, text != nullptr ? std::strlen(text) : 0) {}

    // A buffer may hold a string or not, so say {buffer, size}.
    template <std::size_t Size>
    Bytes(char (&buffer)[Size]) = delete;

    template <class Items,
              class Item = std::remove_pointer_t<decltype(std::declval<const Items&>().data())>,
              class = std::enable_if_t<detail::is_plain<Item>>>
    constexpr Bytes(const Items& items) noexcept
        : Bytes(items.data(), items.size() * sizeof(Item)) {}

    constexpr const void* data() const noexcept { return data_; }
    constexpr std::size_t size() const noexcept { return size_; }

private:
    const void* data_;
    std::size_t size_;
};

namespace detail {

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

// False if the call only ran out of time.
inline bool in_time(nw_status status) {
    const bool late = status == NW_FULL || status == NW_TIMED_OUT;
    check(late ? NW_OK : status);
    return !late;
}

// Makes a call whose last argument is for its result.
template <class Result, class Call, class... Arguments>
Result result(Call call, Arguments... arguments) {
    Result result{};
    check(call(arguments..., &result));
    return result;
}

// A NUL would silently end the address.
inline const char* c_str(const std::string& text) {
    if (text.find('\0') != std::string::npos) {
        throw Error(NW_INVALID_ARGUMENT, EINVAL, "nearwire: a string argument holds a NUL");
    }
    return text.c_str();
}

// Owns a C handle. Once it is closed or moved from, every call on it throws.
template <class Raw, auto Free>
class Handle {
    static constexpr bool can_fail = !std::is_void_v<std::invoke_result_t<decltype(Free), Raw*>>;

public:
    Handle() noexcept = default;
    explicit Handle(Raw* raw) noexcept : raw_(raw) {}
    Handle(Handle&& other) noexcept : raw_(other.release()) {}
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;

    ~Handle() {
        if (raw_ != nullptr) {
            Free(raw_);
        }
    }

    Handle& operator=(Handle&& other) noexcept {
        Free(std::exchange(raw_, other.release()));
        return *this;
    }

    // A sender, a publisher, a receiver or a listener throws if messages are lost, which its
    // destructor cannot do. It is closed all the same.
    void close() noexcept(!can_fail) {
        if constexpr (can_fail) {
            check(Free(release()));
        } else if (raw_ != nullptr) {
            Free(release());
        }
    }

    explicit operator bool() const noexcept { return raw_ != nullptr; }

    // For the C API.
    Raw* get() const noexcept { return raw_; }
    Raw* release() noexcept { return std::exchange(raw_, nullptr); }
    Raw** slot() noexcept { return &raw_; }

private:
    Raw* raw_ = nullptr;
};

}  // namespace detail
}  // namespace nearwire

#endif
