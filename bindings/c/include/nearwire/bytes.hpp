// The bytes that a send takes, and the buffer that a receive fills.
#ifndef NEARWIRE_BYTES_HPP
#define NEARWIRE_BYTES_HPP

#include <cstddef>
#include <cstring>
#include <type_traits>
#include <utility>

namespace nearwire {

namespace detail {

// Whether an item's own bytes are its value. Those of a pointer or a string_view are an address,
// which means nothing to another process.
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

    // A char array may hold a C string or just bytes, so its length is unclear. Pass {buffer,
    // size}.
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

// Memory to fill: a pointer and a size in bytes, an array, or anything with a writable data() and a
// size(). It is never resized.
class Buffer {
    template <class Item>
    using IfWritable = std::enable_if_t<detail::is_plain<Item> && !std::is_const_v<Item>>;

public:
    constexpr Buffer(void* data, std::size_t size) noexcept : data_(data), size_(size) {}

    template <class Item, std::size_t Count, class = IfWritable<Item>>
    constexpr Buffer(Item (&items)[Count]) noexcept : Buffer(items, sizeof(items)) {}

    // A temporary may be a view, such as a span. One that owns its items would lose the message.
    template <
        class Items, class Item = std::remove_pointer_t<decltype(std::declval<Items&>().data())>,
        class = IfWritable<Item>, class = std::enable_if_t<std::is_trivially_destructible_v<Items>>>
    constexpr Buffer(Items&& items) noexcept : Buffer(items.data(), items.size() * sizeof(Item)) {}

    constexpr void* data() const noexcept { return data_; }
    constexpr std::size_t size() const noexcept { return size_; }

private:
    void* data_;
    std::size_t size_;
};

}  // namespace nearwire

#endif
