// Request and reply: direct, through a broker, or on NATS.
#ifndef NEARWIRE_SERVICE_HPP
#define NEARWIRE_SERVICE_HPP

#include "channel.hpp"

namespace nearwire {

// A call that waits for its answer. Destroyed without one, it fails the call with NW_UNANSWERED.
class Request : public detail::Handle<nw_request, nw_request_free>,
                public detail::Readable<Request>,
                public detail::HasOrigin<Request, nw_request_origin>,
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

    // Replies with a braced list or a container of parts, as one message.
    template <class Parts = std::initializer_list<Bytes>>
    void reply_parts(const Parts& parts) const {
        const detail::Batch list(parts);
        detail::check(nw_request_reply_parts(get(), list.data(), list.size()));
    }

    // Fails the call with NW_REJECTED and the first 4 KiB of `reason`, up to any NUL.
    void reject(const std::string& reason) const {
        detail::check(nw_request_reject(get(), reason.c_str()));
    }

    // Fails the call with NW_UNANSWERED now, unless it has been answered. The bytes stay readable.
    void dismiss() const { detail::check(nw_request_dismiss(get())); }

    Loan loan(std::size_t size) const {
        return Loan(detail::result<nw_loan*>(nw_request_loan, get(), size));
    }

    void reply_loan(Loan&& loan) const { detail::check(nw_request_reply_loan(get(), loan.slot())); }

    // Replies with a copy of an array. `items` are as many as `shape` says, in C order.
    template <class T>
    void reply_array(const T* items, const Shape& shape) {
        auto copy = loan_array<T>(shape);
        std::copy_n(items, copy.count(), copy.items());
        reply_loan(std::move(copy));
    }

    // Replies with copies of named arrays. `meta` is JSON, or empty for none.
    void reply_arrays(const std::vector<ArrayToCopy>& arrays, const std::string& meta = "") {
        reply_loan(copy_arrays(arrays, meta));
    }
};

// The owner of a name that clients call, or with the address of a broker or of NATS, a worker.
class Server : public detail::Handle<nw_server, nw_server_close>,
               public detail::Source<Server, Request, nw_server_recv, nw_server_descriptor> {
public:
    using Handle::Handle;

    explicit Server(const std::string& address) {
        detail::check(nw_server_open(detail::c_str(address), slot()));
    }

    std::string address() const { return detail::address_or_empty(nw_server_address(get())); }

    // How many clients were connected during the last call. Through a broker or NATS it is 0.
    std::size_t clients() const noexcept { return nw_server_clients(get()); }
};

// A call in flight. It means something only to its client.
enum class Call : std::uint64_t {};

// Calls a server: directly, through a broker, or on NATS.
class Client : public detail::Handle<nw_client, nw_client_close> {
public:
    using Handle::Handle;

    explicit Client(const std::string& address) {
        detail::check(nw_client_open(detail::c_str(address), slot()));
    }

    std::string address() const { return detail::address_or_empty(nw_client_address(get())); }

    // Sends a request, and waits for its reply. After a timeout the server may still act on it.
    Message call(Bytes request, Timeout timeout = forever) {
        return Message(detail::result<nw_message*>(nw_client_call, get(), request.data(),
                                                   request.size(), timeout.nanoseconds()));
    }

    // Calls with a braced list or a container of parts, as one request.
    template <class Parts = std::initializer_list<Bytes>>
    Message call_parts(const Parts& parts, Timeout timeout = forever) {
        const detail::Batch list(parts);
        return Message(detail::result<nw_message*>(nw_client_call_parts, get(), list.data(),
                                                   list.size(), timeout.nanoseconds()));
    }

    // Lends `size` bytes for a request. Without a server, it waits for one as a call does.
    Loan loan(std::size_t size, Timeout timeout = forever) {
        return Loan(detail::result<nw_loan*>(nw_client_loan, get(), size, timeout.nanoseconds()));
    }

    template <class T>
    ArrayLoan<T> loan_array(const Shape& shape, const std::string& dtype = dtype_of<T>(),
                            Timeout timeout = forever) {
        const nw_array layout = detail::layout_of<T>(shape, dtype);
        const auto size = detail::result<std::size_t>(nw_array_size, &layout);
        return {loan(size, timeout), layout};
    }

    // Calls with a copy of an array. `items` are as many as `shape` says, in C order.
    template <class T>
    Message call_array(const T* items, const Shape& shape, Timeout timeout = forever) {
        const detail::Deadline deadline(timeout);
        auto copy = loan_array<T>(shape, dtype_of<T>(), timeout);
        std::copy_n(items, copy.count(), copy.items());
        return call_loan(std::move(copy), deadline.left());
    }

    // Lends one request for several arrays, each from array_of(). `meta` is JSON, or empty for
    // none.
    ArraysLoan loan_arrays(std::vector<ArraySpec> specs, const std::string& meta = "",
                           Timeout timeout = forever) {
        return {std::move(specs), meta, [&](std::size_t size) { return loan(size, timeout); }};
    }

    // Calls with copies of named arrays.
    Message call_arrays(const std::vector<ArrayToCopy>& arrays, const std::string& meta = "",
                        Timeout timeout = forever) {
        const detail::Deadline deadline(timeout);
        const auto lend = [&](std::size_t size) { return loan(size, timeout); };
        auto copy = ArraysLoan::copy_of(arrays, meta, lend);
        return call_loan(std::move(copy), deadline.left());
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

    // Empty if the call cannot start in time.
    [[nodiscard]] std::optional<Call> try_start(Bytes request, Timeout timeout = at_once) {
        std::uint64_t number = NW_NO_CALL;
        const nw_status status =
            nw_client_start(get(), request.data(), request.size(), timeout.nanoseconds(), &number);
        return detail::in_time(status) ? std::optional(Call{number}) : std::nullopt;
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

    // Empty if the reply does not come in time. The call then stays open.
    [[nodiscard]] std::optional<Message> try_wait(Call call, Timeout timeout = at_once) {
        nw_message* reply = nullptr;
        const nw_status status =
            nw_client_wait(get(), static_cast<std::uint64_t>(call), timeout.nanoseconds(), &reply);
        return detail::in_time(status) ? std::optional<Message>(std::in_place, reply)
                                       : std::nullopt;
    }

    // Waits until any call is answered or fails, so that wait returns at once for it. Empty if no
    // call is open.
    std::optional<Call> wait_any(Timeout timeout = forever) {
        return unless_no_call(
            detail::result<std::uint64_t>(nw_client_wait_any, get(), timeout.nanoseconds()));
    }

    // A call that has been answered or has failed, if there is one.
    std::optional<Call> try_wait_any() {
        return unless_no_call(detail::result<std::uint64_t>(nw_client_try_wait_any, get()));
    }

    // Ends a call and discards its reply. The server is not told.
    void cancel(Call call) {
        detail::check(nw_client_cancel(get(), static_cast<std::uint64_t>(call)));
    }

    // A descriptor for an event loop. It is readable until try_wait_any is empty, and again when
    // that may have changed.
    int descriptor() { return detail::result<int>(nw_client_descriptor, get()); }

private:
    static std::optional<Call> unless_no_call(std::uint64_t call) {
        return call != NW_NO_CALL ? std::optional(Call{call}) : std::nullopt;
    }
};

}  // namespace nearwire

#endif
