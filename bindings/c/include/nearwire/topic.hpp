// Publish and subscribe.
#ifndef NEARWIRE_TOPIC_HPP
#define NEARWIRE_TOPIC_HPP

#include "channel.hpp"

namespace nearwire {

// Sends each message to every subscriber of a topic, on shm:// or nats://. Its destructor closes it
// cleanly, or aborts it if an exception is ending its scope.
class Publisher : public detail::FailingHandle<nw_publisher, nw_publisher_close,
                                               detail::AbortOnFailure<nw_publisher_abort>>,
                  public detail::Sink<Publisher, nw_publisher_send, nw_publisher_send_batch,
                                      nw_publisher_send_parts, nw_publisher_loan,
                                      nw_publisher_send_loan, nw_publisher_flush> {
public:
    using FailingHandle::FailingHandle;

    explicit Publisher(const std::string& address) {
        detail::check(nw_publisher_open(detail::c_str(address), slot()));
    }

    std::string address() const { return detail::address_or_empty(nw_publisher_address(get())); }

    // Leaves as a publisher that failed. Subscribers get all that was sent, and then PeerLost.
    void abort() noexcept { nw_publisher_abort(release()); }

    // How many subscribers there are now. On nats:// it asks them, which takes 200 ms.
    std::size_t subscribers() {
        return detail::result<std::size_t>(nw_publisher_subscribers, get());
    }

    void wait_for_subscribers(std::size_t count = 1, Timeout timeout = forever) {
        detail::check(nw_publisher_wait_for_subscribers(get(), count, timeout.nanoseconds()));
    }
};

// Receives from every publisher of a topic, present and future. It throws Lagged once for each gap,
// unless either end chose ?depth or ?overflow=drop.
class Subscriber
    : public detail::Handle<nw_subscriber, nw_subscriber_close>,
      public detail::Source<Subscriber, Message, nw_subscriber_recv, nw_subscriber_descriptor> {
public:
    using Handle::Handle;

    explicit Subscriber(const std::string& address) {
        detail::check(nw_subscriber_open(detail::c_str(address), slot()));
    }

    std::string address() const { return detail::address_or_empty(nw_subscriber_address(get())); }

    // How many publishers were connected during the last call. On nats:// it is 0.
    std::size_t publishers() const noexcept { return nw_subscriber_publishers(get()); }

    // How many messages were lost before the last receive, from all publishers together.
    std::uint64_t missed() const noexcept { return nw_subscriber_missed(get()); }
};

}  // namespace nearwire

#endif
