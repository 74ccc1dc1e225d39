// Several arrays by name, with metadata in JSON: those to send, and those that were received.
#ifndef NEARWIRE_ARRAYS_HPP
#define NEARWIRE_ARRAYS_HPP

#include <optional>

#include "array.hpp"
#include "handle.hpp"

namespace nearwire {

// The name, the type and the shape of an array that loan_arrays is to lend.
struct ArraySpec {
    std::string name, dtype;
    std::size_t item_size = 0;
    Shape shape;

    // How many items there are.
    std::size_t count() const noexcept { return detail::count_of(shape.data(), shape.size()); }
};

// Describes an array of Ts, such as array_of<float>("depth", {480, 640}).
template <class T>
ArraySpec array_of(std::string name, Shape shape, std::string dtype = dtype_of<T>()) {
    static_assert(std::is_trivially_copyable_v<T>, "an array's items are plain bytes");
    return {std::move(name), std::move(dtype), sizeof(T), std::move(shape)};
}

// An array that send_arrays is to copy, such as {"depth", pointer, {480, 640}}. The items are as
// many as the shape says, in C order.
struct ArrayToCopy {
    template <class T>
    ArrayToCopy(std::string name, const T* first, Shape shape, std::string dtype = dtype_of<T>())
        : spec(array_of<T>(std::move(name), std::move(shape), std::move(dtype))), items(first) {}

    ArraySpec spec;
    const void* items;
};

// For `auto [name, array] : …`.
struct NamedArray {
    std::string_view name;
    Array array;
};

// The named arrays and the metadata in a message or a request. That must outlive this, and all that
// this gives.
class Arrays {
public:
    explicit Arrays(Bytes message) {
        detail::check(nw_arrays_read(message.data(), message.size(), arrays_.slot()));
    }

    // A temporary message would be gone before its arrays are read.
    template <class Owner, class = std::enable_if_t<!std::is_trivially_destructible_v<Owner>>>
    explicit Arrays(const Owner&&) = delete;

    // Throws with NW_NOT_FOUND if no array has the name.
    Array operator[](const std::string& name) const {
        if (auto found = find(name)) {
            return *found;
        }
        detail::raise(NW_NOT_FOUND);
    }

    // Empty if no array has the name.
    std::optional<Array> find(const std::string& name) const {
        nw_array layout{};
        const void* items = nullptr;
        const nw_status status =
            nw_arrays_find(arrays_.get(), detail::c_str(name), &layout, &items);
        if (status == NW_NOT_FOUND) {
            return std::nullopt;
        }
        detail::check(status);
        return Array(layout, items);
    }

    std::size_t size() const noexcept { return nw_arrays_count(arrays_.get()); }

    // Every array, in the sender's order.
    std::vector<NamedArray> list() const {
        std::vector<NamedArray> all;
        all.reserve(size());
        for (std::size_t index = 0; index < size(); ++index) {
            nw_named_array named{};
            const auto* items =
                detail::result<const void*>(nw_arrays_get, arrays_.get(), index, &named);
            all.push_back({named.name, Array(named.array, items)});
        }
        return all;
    }

    // The metadata as JSON text, if there is any. Parse it with any library.
    std::optional<std::string_view> meta() const noexcept {
        return detail::text_if_any(nw_arrays_meta(arrays_.get()));
    }

private:
    detail::Handle<nw_arrays, nw_arrays_free> arrays_;
};

}  // namespace nearwire

#endif
