// Where a message or a request came from.
#ifndef NEARWIRE_ORIGIN_HPP
#define NEARWIRE_ORIGIN_HPP

#include <sys/types.h>

#include <chrono>
#include <optional>

#include "handle.hpp"

namespace nearwire {

// The sender of a message. Two are equal if they are the same sending end.
struct Peer {
    // Tells this sender from the receiver's others, past and future.
    std::uint64_t id = 0;
    // The process that opened the sender, where the kernel vouches for that.
    std::optional<pid_t> pid;

    friend bool operator==(const Peer& one, const Peer& other) noexcept {
        return one.id == other.id;
    }
    friend bool operator!=(const Peer& one, const Peer& other) noexcept {
        return one.id != other.id;
    }
};

namespace detail {

// Adds what is known of its sending to a message or a request. What a scheme cannot know is empty.
template <class Self, auto GetOrigin>
class HasOrigin {
public:
    // On a scheme without connections, the sender needs ?stamp for this.
    std::optional<Peer> sender() const {
        const nw_origin known = origin();
        const auto pid = known.pid != 0 ? std::optional<pid_t>(known.pid) : std::nullopt;
        return known.sender != 0 ? std::optional(Peer{known.sender, pid}) : std::nullopt;
    }

    // How many messages its sender had sent before this one.
    std::optional<std::uint64_t> sequence() const {
        const nw_origin known = origin();
        return known.sender != 0 ? std::optional(known.sequence) : std::nullopt;
    }

    // When it was sent, by the sender's clock, if the sender has ?stamp.
    std::optional<std::chrono::system_clock::time_point> time() const {
        using Clock = std::chrono::system_clock;
        const std::chrono::nanoseconds since_1970(static_cast<std::int64_t>(origin().time_ns));
        const Clock::time_point sent(std::chrono::duration_cast<Clock::duration>(since_1970));
        return since_1970.count() != 0 ? std::optional(sent) : std::nullopt;
    }

    // The subject that it was sent to, on nats://.
    std::optional<std::string_view> subject() const& { return text_if_any(origin().subject); }

    // A temporary gives a copy, since a view of it would dangle.
    std::optional<std::string> subject() const&& { return std::optional<std::string>(subject()); }

    // False if it may have come from the network or from another user, unless the receiver's
    // address has ?trust.
    bool is_trusted() const { return origin().is_trusted; }

private:
    nw_origin origin() const {
        return result<nw_origin>(GetOrigin, static_cast<const Self&>(*this).get());
    }
};

}  // namespace detail

}  // namespace nearwire

#endif
