// The base of every class that owns a handle of the C API.
#ifndef NEARWIRE_HANDLE_HPP
#define NEARWIRE_HANDLE_HPP

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "error.hpp"

namespace nearwire {

namespace detail {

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

    // Closing an end throws if messages are lost, which a destructor cannot report. The handle is
    // freed even then.
    void close() noexcept(!can_fail) {
        if constexpr (can_fail) {
            check(Free(release()));
        } else if (raw_ != nullptr) {
            Free(release());
        }
    }

    explicit operator bool() const noexcept { return raw_ != nullptr; }

    // For the C API. release() gives up ownership, and slot() is where a C call stores a handle.
    Raw* get() const noexcept { return raw_; }
    Raw* release() noexcept { return std::exchange(raw_, nullptr); }
    Raw** slot() noexcept { return &raw_; }

private:
    Raw* raw_ = nullptr;
};

// Copies an end's address. A closed end has none, which the C API gives as null.
inline std::string address_or_empty(const char* address) {
    return address != nullptr ? address : "";
}

// Views text that the C API gives as null where there is none.
inline std::optional<std::string_view> text_if_any(nw_bytes text) noexcept {
    if (text.data == nullptr) {
        return std::nullopt;
    }
    return std::string_view(static_cast<const char*>(text.data), text.size);
}

}  // namespace detail

}  // namespace nearwire

#endif
