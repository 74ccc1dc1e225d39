// Ends whose messages are plain structs, which are read in place.
//
//     nearwire::typed::Receiver<Pose> rx("shm://poses?schema=Pose");
//     nearwire::typed::Sender<Pose> tx("shm://poses?schema=Pose");
//     tx.send({7, {0.5F, 1.5F}});
//     std::cout << rx.recv()->frame;
//
// A message is the struct's bytes and nothing else. One that is an array of one item of that size
// is accepted too, since that is how NumPy sends a record with send_array.
#ifndef NEARWIRE_TYPED_HPP
#define NEARWIRE_TYPED_HPP

#include <cstring>
#include <memory>
#include <vector>

#include "service.hpp"
#include "topic.hpp"

namespace nearwire {
namespace detail {

// Where the one value of `size` bytes lies in a message, or null if that holds anything else.
inline const void* find_value(Bytes message, std::size_t size) noexcept {
    if (message.size() == size) {
        return message.data();
    }
    nw_array array;
    const void* items = nullptr;
    const bool is_array = nw_array_read(message.data(), message.size(), &array, &items) == NW_OK;
    const bool is_one_value =
        is_array && array.item_size == size && count_of(array.shape, array.ndim) == 1;
    return is_one_value ? items : nullptr;
}

inline std::string wrong_size(std::size_t of_struct, std::size_t of_message) {
    return "the struct has " + std::to_string(of_struct) + " bytes, and the message " +
           std::to_string(of_message);
}

template <class T>
bool is_aligned(const void* place) noexcept {
    return reinterpret_cast<std::uintptr_t>(place) % alignof(T) == 0;
}

// What every typed end has. `Ts` are the types that it sends and receives.
template <class End, class... Ts>
class Typed {
    static_assert((std::is_trivially_copyable_v<Ts> && ...),
                  "a struct is sent as its bytes, so it must be trivially copyable");
    static_assert((std::is_standard_layout_v<Ts> && ...),
                  "other languages can only match a struct that has standard layout");
    static_assert((is_plain<Ts> && ...), "a pointer or a view means nothing to another process");

public:
    // Opens an address, as the plain end does.
    explicit Typed(const std::string& address) : end_(address) {}

    // Gives an end a type.
    explicit Typed(End end) noexcept : end_(std::move(end)) {}

    // The end itself, for its other calls or for a WaitSet.
    End& untyped() noexcept { return end_; }
    const End& untyped() const noexcept { return end_; }

    void close() { end_.close(); }

private:
    End end_;
};

}  // namespace detail

namespace typed {

// A received message, or a request, that points to a T.
template <class T, class Owner = Message>
class Received {
public:
    // Throws with NW_INVALID_DATA for a message of another size. If that is a job from file://, it
    // stays in its queue.
    explicit Received(Owner message)
        : message_(std::move(message)), value_(detail::find_value(message_, sizeof(T))) {
        if (value_ == nullptr) {
            refuse();
        }
        if (!detail::is_aligned<T>(value_)) {
            value_ = std::memcpy(copy_.emplace_back().bytes, value_, sizeof(T));
        }
    }

    const T& operator*() const& noexcept { return *static_cast<const T*>(value_); }
    const T* operator->() const noexcept { return static_cast<const T*>(value_); }

    // A temporary gives a copy, since a reference into it would dangle.
    T operator*() const&& noexcept { return **this; }

    // The message itself, for its tag, its sender or its ack.
    const Owner& message() const noexcept { return message_; }

private:
    struct Copy {
        alignas(T) unsigned char bytes[sizeof(T)];
    };

    [[noreturn]] void refuse() const {
        if constexpr (std::is_same_v<Owner, Message>) {
            message_.nack();
        }
        throw Error(NW_INVALID_DATA, EBADMSG,
                    "nearwire: " + detail::wrong_size(sizeof(T), message_.size()) +
                        "\n  give both ends the same type and ?schema");
    }

    Owner message_;
    // Holds the value if the message is not aligned for it, which on shm:// it is up to 64 bytes.
    std::vector<Copy> copy_;
    const void* value_;
};

// A request that points to a Q, and is answered with an R.
template <class Q, class R>
class Request : public Received<Q, nearwire::Request> {
public:
    using Received<Q, nearwire::Request>::Received;

    void reply(const R& reply) const { this->message().reply({std::addressof(reply), sizeof(R)}); }
    void reject(const std::string& reason) const { this->message().reject(reason); }
};

}  // namespace typed

namespace detail {

// A typed sender or publisher.
template <class End, class T>
class TypedSink : public Typed<End, T> {
public:
    using Typed<End, T>::Typed;

    // Waits for room, and throws TimedOut if none comes in time.
    void send(const T& value, Timeout timeout = forever) {
        this->untyped().send({std::addressof(value), sizeof(T)}, timeout);
    }

    // False if no room comes in time.
    [[nodiscard]] bool try_send(const T& value, Timeout timeout = at_once) {
        return this->untyped().try_send({std::addressof(value), sizeof(T)}, timeout);
    }

    // Sends a large value without a copy. `fill(T&)` writes it in a loan, and must set every field.
    // If it throws, nothing is sent.
    template <class Fill>
    void send_with(Fill&& fill, Timeout timeout = forever) {
        Loan loan = this->untyped().loan(sizeof(T));
        void* const place = loan.data();
        if (!is_aligned<T>(place)) {
            throw Error(NW_INVALID_DATA, EBADMSG, "nearwire: a loan is not aligned for this type");
        }
        std::forward<Fill>(fill)(*static_cast<T*>(place));
        this->untyped().send_loan(std::move(loan), timeout);
    }
};

// A typed receiver or subscriber. A message of another size throws with NW_INVALID_DATA, and the
// end goes on.
template <class End, class T>
class TypedSource : public Typed<End, T> {
public:
    using Typed<End, T>::Typed;

    // Waits for the next value, and throws TimedOut if none comes in time.
    typed::Received<T> recv(Timeout timeout = forever) {
        return typed::Received<T>(this->untyped().recv(timeout));
    }

    // Empty if none comes in time.
    [[nodiscard]] std::optional<typed::Received<T>> try_recv(Timeout timeout = at_once) {
        auto message = this->untyped().try_recv(timeout);
        return message ? std::optional<typed::Received<T>>(std::in_place, std::move(*message))
                       : std::nullopt;
    }
};

}  // namespace detail

namespace typed {

template <class T>
using Sender = detail::TypedSink<nearwire::Sender, T>;
template <class T>
using Receiver = detail::TypedSource<nearwire::Receiver, T>;
template <class T>
using Publisher = detail::TypedSink<nearwire::Publisher, T>;
template <class T>
using Subscriber = detail::TypedSource<nearwire::Subscriber, T>;

// Sends a Q, and gets an R.
template <class Q, class R>
class Client : public detail::Typed<nearwire::Client, Q, R> {
public:
    using detail::Typed<nearwire::Client, Q, R>::Typed;

    // Sends a request, and waits for its reply. After a timeout the server may still act on it.
    Received<R> call(const Q& request, Timeout timeout = forever) {
        return Received<R>(this->untyped().call({std::addressof(request), sizeof(Q)}, timeout));
    }
};

// Gets a Q, and answers with an R. It rejects the requests of another size while it waits.
template <class Q, class R>
class Server : public detail::Typed<nearwire::Server, Q, R> {
public:
    using detail::Typed<nearwire::Server, Q, R>::Typed;

    // Waits for the next request, and throws TimedOut if none comes in time.
    Request<Q, R> recv(Timeout timeout = forever) {
        const detail::Deadline deadline(timeout);
        for (;; timeout = deadline.left()) {
            if (auto request = accept(this->untyped().recv(timeout))) {
                return std::move(*request);
            }
        }
    }

    // Empty if none comes in time.
    [[nodiscard]] std::optional<Request<Q, R>> try_recv(Timeout timeout = at_once) {
        const detail::Deadline deadline(timeout);
        while (auto any = this->untyped().try_recv(deadline.left())) {
            if (auto request = accept(std::move(*any))) {
                return request;
            }
        }
        return std::nullopt;
    }

private:
    static std::optional<Request<Q, R>> accept(nearwire::Request request) {
        if (detail::find_value(request, sizeof(Q)) != nullptr) {
            return Request<Q, R>(std::move(request));
        }
        // A rejection that cannot be sent is that one client's trouble, and must not stop the
        // server.
        nw_request_reject(request.get(), detail::wrong_size(sizeof(Q), request.size()).c_str());
        return std::nullopt;
    }
};

}  // namespace typed
}  // namespace nearwire

#endif
