// Received messages.
#ifndef NEARWIRE_MESSAGE_HPP
#define NEARWIRE_MESSAGE_HPP

#include <string_view>
#include <vector>

#include "arrays.hpp"
#include "failure.hpp"
#include "origin.hpp"
#include "parts.hpp"

namespace nearwire {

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

// Adds iterators, str() and the readers of parts and arrays to a class that has data() and size().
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

    // Throws unless the bytes were sent as named arrays.
    Arrays arrays() const& { return Arrays(self()); }
    Arrays arrays() const&& = delete;

    // Throws unless the bytes were sent as parts.
    std::vector<Part> parts() const& { return parts_of(self()); }
    std::vector<Part> parts() const&& = delete;

private:
    const Self& self() const noexcept { return static_cast<const Self&>(*this); }
};

}  // namespace detail

// A received message. A large one from shm:// is the shared memory itself. A job from file:// is
// done when its message is destroyed, but stays if an exception does that.
class Message
    : public detail::FailingHandle<nw_message, detail::free_message, detail::NackOnFailure>,
      public detail::Readable<Message>,
      public detail::HasOrigin<Message, nw_message_origin> {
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
