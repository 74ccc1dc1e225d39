// Waiting for the first of several ends and descriptors.
#ifndef NEARWIRE_WAIT_SET_HPP
#define NEARWIRE_WAIT_SET_HPP

#include <initializer_list>
#include <optional>
#include <vector>

#include "service.hpp"
#include "topic.hpp"

namespace nearwire {

// An end or a descriptor to wait for. It refers to the end, which must outlive it. If the end has
// been closed or moved from, the wait throws.
class Waitable {
public:
    Waitable(Receiver& end) noexcept : end_(&end), to_c_(convert<Receiver, nw_receiver_waitable>) {}
    Waitable(Subscriber& end) noexcept
        : end_(&end), to_c_(convert<Subscriber, nw_subscriber_waitable>) {}
    Waitable(Server& end) noexcept : end_(&end), to_c_(convert<Server, nw_server_waitable>) {}
    Waitable(Client& end) noexcept : end_(&end), to_c_(convert<Client, nw_client_waitable>) {}
    Waitable(Listener& end) noexcept : end_(&end), to_c_(convert<Listener, nw_listener_waitable>) {}
    Waitable(int fd) noexcept : fd_(fd) {}

    // For the C API.
    nw_waitable get() const noexcept { return end_ != nullptr ? to_c_(end_) : nw_fd_waitable(fd_); }

private:
    // The C handle is read from the end at each wait. One that was saved here would dangle after
    // the end's close().
    template <class End, auto MakeWaitable>
    static nw_waitable convert(void* end) noexcept {
        return MakeWaitable(static_cast<End*>(end)->get());
    }

    void* end_ = nullptr;
    nw_waitable (*to_c_)(void*) = nullptr;
    int fd_ = -1;
};

// Waits for the first of several sources to be ready, and serves busy ones in turn. An end is ready
// when its next receive or accept returns at once, with a result or an exception. A client is ready
// when one of its calls has been answered, and a descriptor when it is readable.
//
// The sources are a braced list, or a container of Waitables, of ends or of descriptors. They can
// differ from one wait to the next.
class WaitSet : public detail::Handle<nw_wait_set, nw_wait_set_free> {
public:
    WaitSet() { detail::check(nw_wait_set_new(slot())); }

    // Gives the index of a source that is ready, and throws TimedOut if none is in time.
    template <class Sources = std::initializer_list<Waitable>>
    std::size_t wait(Sources&& sources, Timeout timeout = forever) {
        std::size_t index = 0;
        detail::check(wait_for(sources, timeout, index));
        return index;
    }

    // Empty if no source is ready in time.
    template <class Sources = std::initializer_list<Waitable>>
    [[nodiscard]] std::optional<std::size_t> try_wait(Sources&& sources,
                                                      Timeout timeout = at_once) {
        std::size_t index = 0;
        const bool is_ready = detail::in_time(wait_for(sources, timeout, index));
        return is_ready ? std::optional(index) : std::nullopt;
    }

private:
    template <class Sources>
    nw_status wait_for(Sources& sources, Timeout timeout, std::size_t& index) {
        converted_.clear();
        for (auto& source : sources) {
            converted_.push_back(Waitable(source).get());
        }
        return nw_wait_set_wait(get(), converted_.data(), converted_.size(), timeout.nanoseconds(),
                                &index);
    }

    // A member, so that each wait reuses its memory.
    std::vector<nw_waitable> converted_;
};

}  // namespace nearwire

#endif
