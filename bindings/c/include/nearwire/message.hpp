// Received messages and loans, as bytes or as arrays for NumPy.
#ifndef NEARWIRE_MESSAGE_HPP
#define NEARWIRE_MESSAGE_HPP

#include <algorithm>
#include <array>
#include <complex>
#include <string_view>
#include <vector>

#include "bytes.hpp"
#include "failure.hpp"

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

    // Throws unless the items are Ts. For records, give the dtype that was expected.
    template <class T>
    const T* items(const std::string& expected = dtype_of<T>()) const {
        if (dtype() != expected || item_size() != sizeof(T)) {
            throw Error(NW_INVALID_DATA, EBADMSG,
                        "nearwire: the array's items are not " + expected);
        }
        if (reinterpret_cast<std::uintptr_t>(items_) % alignof(T) != 0) {
            throw Error(NW_INVALID_DATA, EBADMSG,
                        "nearwire: the array is not aligned; copy raw_items()");
        }
        return static_cast<const T*>(items_);
    }

    const void* raw_items() const noexcept { return items_; }

private:
    nw_array layout_{};
    const void* items_ = nullptr;
};

// A message being written in place. Destroyed instead of sent, it sends nothing.
class Loan : public detail::Handle<nw_loan, nw_loan_free> {
public:
    using Handle::Handle;

    std::uint8_t* data() const noexcept { return static_cast<std::uint8_t*>(nw_loan_data(get())); }
    std::size_t size() const noexcept { return nw_loan_size(get()); }
    std::uint8_t* begin() const noexcept { return data(); }
    std::uint8_t* end() const noexcept { return data() + size(); }

    void truncate(std::size_t size) { detail::check(nw_loan_truncate(get(), size)); }
};

// A loan that has an array's header, and room for its items.
template <class T>
class ArrayLoan : public Loan {
public:
    ArrayLoan(Loan loan, const nw_array& layout)
        : Loan(std::move(loan)), items_(detail::result<void*>(nw_array_write, &layout, get())) {}

    // Null once the loan has been sent.
    T* items() const noexcept { return get() != nullptr ? static_cast<T*>(items_) : nullptr; }

    // How many items there are.
    std::size_t count() const noexcept {
        if (get() == nullptr) {
            return 0;
        }
        const auto bytes = static_cast<std::size_t>(end() - static_cast<std::uint8_t*>(items_));
        return bytes / sizeof(T);
    }

private:
    void* items_;
};

namespace detail {

// Reads a message's first fields in place, with no call into the library.
inline const nw_message_head& head(const nw_message* message) noexcept {
    static constexpr nw_message_head none{};
    return message != nullptr ? *reinterpret_cast<const nw_message_head*>(message) : none;
}

// A message that holds nothing but a small buffer is freed by one store, which tells its end that
// the buffer can be used again. Any other needs the library.
inline void free_message(nw_message* message) noexcept {
    if (std::uint8_t* lent = head(message).lent) {
        __atomic_store_n(lent, 0, __ATOMIC_RELEASE);
    } else {
        nw_message_free(message);
    }
}

struct NackOnFailure {
    // A message that one store frees is never a job. Leaving those out keeps the cost of counting
    // exceptions off the fast path.
    static bool applies(const nw_message* message) noexcept {
        return message != nullptr && head(message).lent == nullptr;
    }

    static void fail(nw_message* message) noexcept {
        nw_message_nack(message);
        nw_message_free(message);
    }
};

// Adds iterators, str() and array() to a class that has data() and size().
template <class Self>
class Readable {
public:
    const std::uint8_t* begin() const noexcept { return self().data(); }
    const std::uint8_t* end() const noexcept { return begin() + self().size(); }

    std::string_view str() const& noexcept {
        return {reinterpret_cast<const char*>(begin()), self().size()};
    }

    // A temporary gives a copy, since a view of it would dangle.
    std::string str() const&& { return std::string(str()); }

    // Throws unless the bytes were sent as an array.
    Array array() const& { return Array(self()); }
    Array array() const&& = delete;

private:
    const Self& self() const noexcept { return static_cast<const Self&>(*this); }
};

// Describes an array of Ts. The result points to `dtype`, which must outlive it.
template <class T>
nw_array layout_of(const Shape& shape, const std::string& dtype) {
    static_assert(std::is_trivially_copyable_v<T>, "an array's items are plain bytes");
    nw_array layout{c_str(dtype), sizeof(T), shape.size(), {}};
    // A shape with too many dimensions keeps its true ndim, for the library to refuse.
    const std::size_t fitting = std::min<std::size_t>(shape.size(), NW_MAX_DIMENSIONS);
    std::copy_n(shape.begin(), fitting, layout.shape);
    return layout;
}

// Adds loan_array() to a class that has loan().
template <class Self>
class Lender {
public:
    template <class T>
    ArrayLoan<T> loan_array(const Shape& shape, const std::string& dtype = dtype_of<T>()) {
        const nw_array layout = layout_of<T>(shape, dtype);
        const auto size = result<std::size_t>(nw_array_size, &layout);
        return {static_cast<Self&>(*this).loan(size), layout};
    }
};

}  // namespace detail

// A received message. A large one from shm:// is the shared memory itself. A job from file:// is
// done when its message is destroyed, but stays if an exception does that.
class Message
    : public detail::FailingHandle<nw_message, detail::free_message, detail::NackOnFailure>,
      public detail::Readable<Message> {
public:
    using FailingHandle::FailingHandle;

    const std::uint8_t* data() const noexcept {
        return static_cast<const std::uint8_t*>(detail::head(get()).data);
    }

    std::size_t size() const noexcept { return detail::head(get()).size; }
    std::uint8_t tag() const noexcept { return nw_message_tag(get()); }

    // How many of the same publisher's messages the subscriber lost just before this one.
    std::uint64_t missed() const noexcept { return nw_message_missed(get()); }

    // ack says that a job from file:// is done, and nack that it has failed and is to be delivered
    // again. Only the first of these calls counts, and on other schemes neither does anything.
    void ack() const { detail::check(nw_message_ack(get())); }
    void nack() const { detail::check(nw_message_nack(get())); }

    // Whether this is a job from file:// that has had neither ack nor nack.
    bool awaits_ack() const noexcept { return nw_message_awaits_ack(get()); }

    // How often a job from file:// has been delivered, counting this time.
    std::uint32_t deliveries() const noexcept { return nw_message_deliveries(get()); }

    // Takes the descriptors that came with the message, for the caller to close.
    std::vector<int> take_fds() {
        std::vector<int> fds(NW_MAX_FDS);
        const auto count = detail::result<std::size_t>(nw_message_take_fds, get(), fds.data());
        fds.resize(count);
        return fds;
    }
};

}  // namespace nearwire

#endif
