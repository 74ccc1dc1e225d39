// Publish and subscribe, and request and reply.
#ifndef NEARWIRE_PATTERNS_HPP
#define NEARWIRE_PATTERNS_HPP

#include "channel.hpp"

namespace nearwire {

// Sends each message to every subscriber of a topic, on shm:// or nats://. It ends as a Sender
// does.
class Publisher : public detail::FailingHandle<nw_publisher, nw_publisher_close,
                                               detail::AbortOnFailure<nw_publisher_abort>>,
                  public detail::Sink<Publisher, nw_publisher_send, nw_publisher_loan,
                                      nw_publisher_send_loan, nw_publisher_flush> {
public:
    using FailingHandle::FailingHandle;

    explicit Publisher(const std::string& address) {
        detail::check(nw_publisher_open(detail::c_str(address), slot()));
    }

    void abort() noexcept { nw_publisher_abort(release()); }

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

    // How many messages were lost before the last receive, from all publishers together.
    std::uint64_t missed() const noexcept { return nw_subscriber_missed(get()); }
};

// A call that waits for its answer. Destroyed without one, it fails the call with NW_UNANSWERED.
class Request : public detail::Handle<nw_request, nw_request_free>,
                public detail::Readable<Request>,
                public detail::Lender<Request> {
public:
    using Handle::Handle;

    const std::uint8_t* data() const noexcept {
        return static_cast<const std::uint8_t*>(nw_request_data(get()));
    }

    std::size_t size() const noexcept { return nw_request_size(get()); }

    void reply(Bytes reply) const {
        detail::check(nw_request_reply(get(), reply.data(), reply.size()));
    }

    // Fails the call with NW_REJECTED and the first 4 KiB of `reason`, up to any NUL.
    void reject(const std::string& reason) const {
        detail::check(nw_request_reject(get(), reason.c_str()));
    }

    Loan loan(std::size_t size) const {
        return Loan(detail::result<nw_loan*>(nw_request_loan, get(), size));
    }

    void reply_loan(Loan&& loan) const { detail::check(nw_request_reply_loan(get(), loan.slot())); }
};

// The owner of a name that clients call, or with the address of a broker or of NATS, a worker.
class Server : public detail::Handle<nw_server, nw_server_close>,
               public detail::Source<Server, Request, nw_server_recv, nw_server_descriptor> {
public:
    using Handle::Handle;

    explicit Server(const std::string& address) {
        detail::check(nw_server_open(detail::c_str(address), slot()));
    }
};

// A call in flight. It means something only to its client.
enum class Call : std::uint64_t {};

// Calls a server: directly, through a broker, or on NATS.
class Client : public detail::Handle<nw_client, nw_client_close>, public detail::Lender<Client> {
public:
    using Handle::Handle;

    explicit Client(const std::string& address) {
        detail::check(nw_client_open(detail::c_str(address), slot()));
    }

    // Sends a request, and waits for its reply. After a timeout the server may still act on it.
    Message call(Bytes request, Timeout timeout = forever) {
        return Message(detail::result<nw_message*>(nw_client_call, get(), request.data(),
                                                   request.size(), timeout.nanoseconds()));
    }

    // Without a server, it waits for one as a call does.
    Loan loan(std::size_t size, Timeout timeout = forever) {
        return Loan(detail::result<nw_loan*>(nw_client_loan, get(), size, timeout.nanoseconds()));
    }

    Message call_loan(Loan&& loan, Timeout timeout = forever) {
        return Message(detail::result<nw_message*>(nw_client_call_loan, get(), loan.slot(),
                                                   timeout.nanoseconds()));
    }

    // Sends a request without waiting for its reply.
    Call start(Bytes request, Timeout timeout = forever) {
        return Call{detail::result<std::uint64_t>(nw_client_start, get(), request.data(),
                                                  request.size(), timeout.nanoseconds())};
    }

    Call start_loan(Loan&& loan, Timeout timeout = forever) {
        return Call{detail::result<std::uint64_t>(nw_client_start_loan, get(), loan.slot(),
                                                  timeout.nanoseconds())};
    }

    // Waits for the reply to a call, which ends it. After a timeout it stays open.
    Message wait(Call call, Timeout timeout = forever) {
        return Message(detail::result<nw_message*>(
            nw_client_wait, get(), static_cast<std::uint64_t>(call), timeout.nanoseconds()));
    }

    // Waits for a call for which wait returns at once. Empty if no call is open.
    std::optional<Call> wait_any(Timeout timeout = forever) {
        return some(
            detail::result<std::uint64_t>(nw_client_wait_any, get(), timeout.nanoseconds()));
    }

    std::optional<Call> try_wait_any() {
        return some(detail::result<std::uint64_t>(nw_client_try_wait_any, get()));
    }

    // Ends a call and discards its reply. The server is not told.
    void cancel(Call call) {
        detail::check(nw_client_cancel(get(), static_cast<std::uint64_t>(call)));
    }

    // For an event loop. It is readable until try_wait_any is empty, and again when that may have
    // changed.
    int descriptor() { return detail::result<int>(nw_client_descriptor, get()); }

private:
    static std::optional<Call> some(std::uint64_t call) {
        return call != NW_NO_CALL ? std::optional(Call{call}) : std::nullopt;
    }
};

}  // namespace nearwire

#endif
