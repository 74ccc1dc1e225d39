// An array for NumPy: its type, its shape, and its items in a received message.
#ifndef NEARWIRE_ARRAY_HPP
#define NEARWIRE_ARRAY_HPP

#include <algorithm>
#include <complex>
#include <functional>
#include <numeric>
#include <string_view>
#include <vector>

#include "bytes.hpp"
#include "error.hpp"

namespace nearwire {

using Shape = std::vector<std::size_t>;

namespace detail {

template <class T>
inline constexpr bool is_complex = false;
template <class T>
inline constexpr bool is_complex<std::complex<T>> = true;

}  // namespace detail

// NumPy's name for a number type, such as "<f4".
template <class T>
std::string dtype_of() {
    static_assert(std::is_arithmetic_v<T> || detail::is_complex<T>,
                  "give this type's dtype as text");
    const char native = __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '<' : '>';
    const char kind = detail::is_complex<T>         ? 'c'
                      : std::is_same_v<T, bool>     ? 'b'
                      : std::is_floating_point_v<T> ? 'f'
                      : std::is_signed_v<T>         ? 'i'
                                                    : 'u';
    const char byte_order = sizeof(T) == 1 ? '|' : native;
    return std::string{byte_order, kind} + std::to_string(sizeof(T));
}

namespace detail {

// Describes an array. The result points to `dtype`, which must outlive it.
inline nw_array layout_of(const Shape& shape, const std::string& dtype, std::size_t item_size) {
    nw_array layout{c_str(dtype), item_size, shape.size(), {}};
    // A shape with too many dimensions keeps its true ndim, for the library to refuse.
    const std::size_t fitting = std::min<std::size_t>(shape.size(), NW_MAX_DIMENSIONS);
    std::copy_n(shape.begin(), fitting, layout.shape);
    return layout;
}

template <class T>
nw_array layout_of(const Shape& shape, const std::string& dtype) {
    static_assert(std::is_trivially_copyable_v<T>, "an array's items are plain bytes");
    return layout_of(shape, dtype, sizeof(T));
}

inline std::size_t count_of(const std::size_t* shape, std::size_t ndim) noexcept {
    return std::accumulate(shape, shape + ndim, std::size_t{1}, std::multiplies<>());
}

// Throws unless an array's items can be used as Ts, whose dtype is `expected`.
template <class T>
void check_items(std::string_view dtype, std::size_t item_size, const void* items,
                 const std::string& expected) {
    if (dtype != expected || item_size != sizeof(T)) {
        throw Error(NW_INVALID_DATA, EBADMSG, "nearwire: the array's items are not " + expected);
    }
    if (reinterpret_cast<std::uintptr_t>(items) % alignof(T) != 0) {
        throw Error(NW_INVALID_DATA, EBADMSG,
                    "nearwire: the array is not aligned; copy raw_items()");
    }
}

}  // namespace detail

// The array in a message or a request, which must outlive it. Its items lie in C order.
class Array {
public:
    explicit Array(Bytes message) {
        detail::check(nw_array_read(message.data(), message.size(), &layout_, &items_));
    }

    // A temporary message would be gone before its items are read.
    template <class Owner, class = std::enable_if_t<!std::is_trivially_destructible_v<Owner>>>
    explicit Array(const Owner&&) = delete;

    std::string_view dtype() const noexcept { return layout_.dtype; }
    std::size_t item_size() const noexcept { return layout_.item_size; }
    Shape shape() const { return {layout_.shape, layout_.shape + layout_.ndim}; }

    // How many items there are.
    std::size_t count() const noexcept { return detail::count_of(layout_.shape, layout_.ndim); }

    // Throws unless the items are Ts. For records, give the dtype that was expected.
    template <class T>
    const T* items(const std::string& expected = dtype_of<T>()) const {
        detail::check_items<T>(dtype(), item_size(), items_, expected);
        return static_cast<const T*>(items_);
    }

    const void* raw_items() const noexcept { return items_; }

private:
    friend class Arrays;

    Array(const nw_array& layout, const void* items) noexcept : layout_(layout), items_(items) {}

    nw_array layout_{};
    const void* items_ = nullptr;
};

}  // namespace nearwire

#endif
