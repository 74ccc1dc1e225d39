// Channels: one way or both, with a name or without.
#ifndef NEARWIRE_CHANNEL_HPP
#define NEARWIRE_CHANNEL_HPP

#include <sys/types.h>

#include <array>
#include <initializer_list>
#include <iterator>
#include <optional>

#include "loan.hpp"
#include "message.hpp"
#include "timeout.hpp"

namespace nearwire {
namespace detail {

template <auto Abort>
struct AbortOnFailure {
    static bool applies(const void*) noexcept { return true; }
    static constexpr auto fail = Abort;
};

// Lists where the bytes of each message, or of each part of one, are. They must outlive it.
class Batch {
public:
    template <class Messages>
    explicit Batch(const Messages& messages) {
        static_assert(std::is_lvalue_reference_v<decltype(*std::begin(messages))>,
                      "a range that makes its messages on demand would free them before the send");
        if (std::size(messages) > short_.size()) {
            long_.resize(std::size(messages));
        }
        nw_bytes* const items = long_.empty() ? short_.data() : long_.data();
        for (const auto& message : messages) {
            const Bytes bytes = message;
            items[size_++] = {bytes.data(), bytes.size()};
        }
    }

    const nw_bytes* data() const noexcept { return long_.empty() ? short_.data() : long_.data(); }
    std::size_t size() const noexcept { return size_; }

private:
    // Only a batch that is too long for this allocates.
    std::array<nw_bytes, 256> short_;
    std::vector<nw_bytes> long_;
    std::size_t size_ = 0;
};

// The calls that a sender and a publisher share.
template <class Self, auto Send, auto SendBatch, auto SendParts, auto Lend, auto SendLoan,
          auto Flush>
class Sink : public Lender<Self> {
public:
    // Waits for room, and throws TimedOut if none comes in time.
    void send(Bytes message, Timeout timeout = forever) { send_tagged(0, message, timeout); }

    void send_tagged(std::uint8_t tag, Bytes message, Timeout timeout = forever) {
        check(Send(raw(), message.data(), message.size(), tag, timeout.nanoseconds()));
    }

    // False if no room comes in time.
    [[nodiscard]] bool try_send(Bytes message, Timeout timeout = at_once) {
        return try_send_tagged(0, message, timeout);
    }

    [[nodiscard]] bool try_send_tagged(std::uint8_t tag, Bytes message, Timeout timeout = at_once) {
        return in_time(Send(raw(), message.data(), message.size(), tag, timeout.nanoseconds()));
    }

    // Sends a braced list or a container of messages, with as few system calls as the scheme
    // allows. It waits for room without a limit. If one is too large, none is sent. After other
    // exceptions, some may have been.
    template <class Messages = std::initializer_list<Bytes>>
    void send_batch(const Messages& messages) {
        const Batch batch(messages);
        check(SendBatch(raw(), batch.data(), batch.size(), NW_FOREVER, nullptr));
    }

    // Sends the messages one by one for as long as room comes in time, and says how many went.
    template <class Messages = std::initializer_list<Bytes>>
    [[nodiscard]] std::size_t try_send_batch(const Messages& messages, Timeout timeout = at_once) {
        const Batch batch(messages);
        std::size_t sent = 0;
        in_time(SendBatch(raw(), batch.data(), batch.size(), timeout.nanoseconds(), &sent));
        return sent;
    }

    // Sends a braced list or a container of parts as one message, for Message::parts.
    template <class Parts = std::initializer_list<Bytes>>
    void send_parts(const Parts& parts, Timeout timeout = forever) {
        send_parts_tagged(0, parts, timeout);
    }

    template <class Parts = std::initializer_list<Bytes>>
    void send_parts_tagged(std::uint8_t tag, const Parts& parts, Timeout timeout = forever) {
        const Batch list(parts);
        check(SendParts(raw(), list.data(), list.size(), tag, timeout.nanoseconds()));
    }

    // Lends `size` bytes to fill for send_loan. On shm:// they are the shared memory itself. It
    // never waits.
    Loan loan(std::size_t size) { return Loan(result<nw_loan*>(Lend, raw(), size)); }

    // After an exception the caller still has the loan.
    void send_loan(Loan&& loan, Timeout timeout = forever) {
        send_loan_tagged(0, std::move(loan), timeout);
    }

    void send_loan_tagged(std::uint8_t tag, Loan&& loan, Timeout timeout = forever) {
        check(SendLoan(raw(), loan.slot(), tag, timeout.nanoseconds()));
    }

    // Sends a copy of an array, for NumPy. `items` are as many as `shape` says, in C order.
    template <class T>
    void send_array(const T* items, const Shape& shape, Timeout timeout = forever) {
        auto loan = this->template loan_array<T>(shape);
        std::copy_n(items, loan.count(), loan.items());
        send_loan(std::move(loan), timeout);
    }

    // Sends copies of named arrays as one message. `meta` is JSON, or empty for none.
    void send_arrays(const std::vector<ArrayToCopy>& arrays, const std::string& meta = "",
                     Timeout timeout = forever) {
        send_loan(this->copy_arrays(arrays, meta), timeout);
    }

    // Finishes a message that a timeout cut short on a byte stream. On nats://, waits until a
    // server has all that was sent.
    void flush(Timeout timeout = forever) { check(Flush(raw(), timeout.nanoseconds())); }

private:
    auto* raw() const noexcept { return static_cast<const Self&>(*this).get(); }
};

// The calls that a receiver, a subscriber and a server share.
template <class Self, class Item, auto Recv, auto Descriptor>
class Source {
    using RawItem = decltype(std::declval<Item&>().get());

public:
    // Waits for the next message or request, and throws TimedOut if none comes in time.
    Item recv(Timeout timeout = forever) {
        return Item(result<RawItem>(Recv, raw(), timeout.nanoseconds()));
    }

    // Empty if none comes in time.
    [[nodiscard]] std::optional<Item> try_recv(Timeout timeout = at_once) {
        RawItem item = nullptr;
        const bool came = in_time(Recv(raw(), timeout.nanoseconds(), &item));
        return came ? std::optional<Item>(std::in_place, item) : std::nullopt;
    }

    // A descriptor for an event loop. It is readable until try_recv is empty, and again when that
    // may have changed.
    int descriptor() { return result<int>(Descriptor, raw()); }

private:
    auto* raw() const noexcept { return static_cast<const Self&>(*this).get(); }
};

}  // namespace detail

// An end on its way across a fork. One process opens the token, and the other destroys it.
template <class End, class Raw, void (*Free)(Raw*), auto Open>
class Token : public detail::Handle<Raw, Free> {
public:
    using detail::Handle<Raw, Free>::Handle;

    End open() {
        End end;
        detail::check(Open(this->release(), end.slot()));
        return end;
    }
};

class Sender;
class Receiver;
using SenderToken = Token<Sender, nw_sender_token, nw_sender_token_free, nw_sender_token_open>;
using ReceiverToken =
    Token<Receiver, nw_receiver_token, nw_receiver_token_free, nw_receiver_token_open>;

// The sending end of a channel. Its destructor closes it cleanly, or aborts it if an exception is
// ending its scope. Either way what it sent still arrives.
class Sender
    : public detail::FailingHandle<nw_sender, nw_sender_close,
                                   detail::AbortOnFailure<nw_sender_abort>>,
      public detail::Sink<Sender, nw_sender_send, nw_sender_send_batch, nw_sender_send_parts,
                          nw_sender_loan, nw_sender_send_loan, nw_sender_flush> {
public:
    using FailingHandle::FailingHandle;

    // Opens a name that a receiver owns, or will own within 5 seconds (?connect_timeout).
    explicit Sender(const std::string& address) {
        detail::check(nw_sender_open(detail::c_str(address), slot()));
    }

    // Sends a message with copies of descriptors, for Message::take_fds.
    void send_with_fds(Bytes message, const std::vector<int>& fds, Timeout timeout = forever) {
        send_with_fds_tagged(0, message, fds, timeout);
    }

    void send_with_fds_tagged(std::uint8_t tag, Bytes message, const std::vector<int>& fds,
                              Timeout timeout = forever) {
        detail::check(nw_sender_send_with_fds_timeout(get(), message.data(), message.size(),
                                                      fds.data(), fds.size(), tag,
                                                      timeout.nanoseconds()));
    }

    // The same for a braced list, which needs no allocation.
    void send_with_fds(Bytes message, std::initializer_list<int> fds, Timeout timeout = forever) {
        send_with_fds_tagged(0, message, fds, timeout);
    }

    void send_with_fds_tagged(std::uint8_t tag, Bytes message, std::initializer_list<int> fds,
                              Timeout timeout = forever) {
        detail::check(nw_sender_send_with_fds_timeout(get(), message.data(), message.size(),
                                                      fds.begin(), fds.size(), tag,
                                                      timeout.nanoseconds()));
    }

    // Waits until the receiver has taken every message.
    void drain(Timeout timeout = forever) {
        detail::check(nw_sender_drain(get(), timeout.nanoseconds()));
    }

    // Leaves as a sender that failed. The receiver gets all that was sent, and then PeerLost.
    void abort() noexcept { nw_sender_abort(release()); }

    std::size_t max_message() const noexcept { return nw_sender_max_message(get()); }

    std::string address() const { return detail::address_or_empty(nw_sender_address(get())); }

    SenderToken into_token() && {
        return SenderToken(detail::result<nw_sender_token*>(nw_sender_into_token, release()));
    }
};

// The receiving end of a channel. After a sender's last message it throws PeerLost if that died or
// aborted, and Closed when no sender is left.
class Receiver
    : public detail::FailingHandle<nw_receiver, nw_receiver_close,
                                   detail::AbortOnFailure<nw_receiver_abort>>,
      public detail::Source<Receiver, Message, nw_receiver_recv, nw_receiver_descriptor> {
public:
    using FailingHandle::FailingHandle;

    // Becomes the owner of a name, which any number of senders may open.
    explicit Receiver(const std::string& address) {
        detail::check(nw_receiver_open(detail::c_str(address), slot()));
    }

    // Like recv, but copies the message to the start of `buffer`, and gives its length in bytes. It
    // may overwrite the rest of `buffer` too, even if it fails. A message that does not fit is
    // NW_TOO_LARGE, and stays for the next receive. A job from file:// is done at the next receive,
    // wait or close, but stays if an exception destroys the receiver first.
    std::size_t recv_into(Buffer buffer, Timeout timeout = forever) {
        return detail::result<std::size_t>(nw_receiver_recv_into, get(), buffer.data(),
                                           buffer.size(), timeout.nanoseconds());
    }

    // Empty if no message comes in time.
    [[nodiscard]] std::optional<std::size_t> try_recv_into(Buffer buffer,
                                                           Timeout timeout = at_once) {
        std::size_t size = 0;
        const nw_status status = nw_receiver_recv_into(get(), buffer.data(), buffer.size(),
                                                       timeout.nanoseconds(), &size);
        return detail::in_time(status) ? std::optional(size) : std::nullopt;
    }

    // Leaves as a receiver that failed. A job that the last recv_into copied stays in its queue.
    void abort() noexcept { nw_receiver_abort(release()); }

    // For port 0, it has the real port.
    std::string address() const { return detail::address_or_empty(nw_receiver_address(get())); }

    // How many senders were connected during the last call. Always 0 without connections.
    std::size_t senders() const noexcept { return nw_receiver_senders(get()); }

    // Whether try_recv is worth calling, for a loop that polls. It makes no system call, and only
    // on shm:// can it say no.
    bool may_be_ready() noexcept { return nw_receiver_may_be_ready(get()); }

    ReceiverToken into_token() && {
        return ReceiverToken(detail::result<nw_receiver_token*>(nw_receiver_into_token, release()));
    }
};

// For `auto [tx, rx] = …`.
struct Ends {
    Sender tx;
    Receiver rx;
};

namespace detail {

// Makes a C call whose last two arguments point to a new sender and a new receiver.
template <class Call, class... Arguments>
Ends ends(Call call, Arguments... arguments) {
    Ends made;
    check(call(arguments..., made.tx.slot(), made.rx.slot()));
    return made;
}

}  // namespace detail

// The owner of a name that others connect to. Accepted ends outlive it.
class Listener : public detail::Handle<nw_listener, nw_listener_close> {
public:
    using Handle::Handle;

    explicit Listener(const std::string& address) {
        detail::check(nw_listen(detail::c_str(address), slot()));
    }

    Ends accept(Timeout timeout = forever) {
        return detail::ends(nw_listener_accept, get(), timeout.nanoseconds());
    }

    [[nodiscard]] std::optional<Ends> try_accept(Timeout timeout = at_once) {
        Ends made;
        const nw_status status =
            nw_listener_accept(get(), timeout.nanoseconds(), made.tx.slot(), made.rx.slot());
        return detail::in_time(status) ? std::optional(std::move(made)) : std::nullopt;
    }

    int descriptor() { return detail::result<int>(nw_listener_descriptor, get()); }

    // For port 0, it has the real port.
    std::string address() const { return detail::address_or_empty(nw_listener_address(get())); }
};

inline Listener listen(const std::string& address) { return Listener(address); }

// Connects both ways to a name on which someone listens, or will within 5 seconds.
inline Ends connect(const std::string& address) {
    return detail::ends(nw_connect, detail::c_str(address));
}

// Makes both ends of a one-way channel without a name.
inline Ends channel(const std::string& scheme = "shm") {
    return detail::ends(nw_channel, detail::c_str(scheme));
}

// For `auto [pid, tx, rx] = …`. The caller waits for the process.
struct Spawned {
    pid_t pid = 0;
    Sender tx;
    Receiver rx;
};

// Starts a program, found as by execvp, with a two-way connection for which it calls parent().
inline Spawned spawn(const std::vector<std::string>& words, const std::string& scheme = "shm") {
    // The extra item stays null, and ends the list.
    std::vector<const char*> argv(words.size() + 1);
    std::transform(words.begin(), words.end(), argv.begin(), detail::c_str);
    Spawned made;
    detail::check(
        nw_spawn(argv.data(), detail::c_str(scheme), &made.pid, made.tx.slot(), made.rx.slot()));
    return made;
}

// In a program that a spawn started, gives the connection to its parent. It works once.
inline Ends parent() { return detail::ends(nw_parent); }

}  // namespace nearwire

#endif
