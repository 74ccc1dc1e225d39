// How long a call may wait.
#ifndef NEARWIRE_TIMEOUT_HPP
#define NEARWIRE_TIMEOUT_HPP

#include <chrono>
#include <cstdint>

#include "../nearwire.h"

namespace nearwire {

// Made from any std::chrono duration. A negative one does not wait. By default there is no limit.
class Timeout {
public:
    constexpr Timeout() noexcept = default;

    template <class Rep, class Period>
    constexpr Timeout(std::chrono::duration<Rep, Period> length) noexcept {
        // A duration such as hours::max() would overflow 64 bits of nanoseconds. So it is measured
        // as a double, and one that long means no limit.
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

// One timeout that several waits in a row share.
class Deadline {
public:
    explicit Deadline(Timeout timeout) noexcept : limit_(timeout.nanoseconds()) {}

    Timeout left() const noexcept {
        const auto passed = std::chrono::steady_clock::now() - start_;
        return limit_.count() < 0 ? forever : Timeout(limit_ - passed);
    }

    bool has_passed() const noexcept { return left().nanoseconds() == 0; }

private:
    std::chrono::nanoseconds limit_;
    std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace detail

}  // namespace nearwire

#endif
